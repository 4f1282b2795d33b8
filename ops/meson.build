sources += files(
  'attention/cache.cpp',
  'attention/causal.cpp',
  'attention/head.cpp',
  'attention/masked.cpp',
  'choices.cpp',
  'cpu/gemm/tiles.cpp',
  'cpu/memory.cpp',
  'elementwise.cpp',
  'kernels/open_device.cpp',
  'kernels/plugins.cpp',
  'layers.cpp',
  'linear.cpp',
  'loss.cpp',
  'matmul.cpp',
  'norm.cpp',
  'product.cpp',
  'reductions.cpp',
  'relay.cpp',
  'views.cpp',
)
# Highway compiles each of these once for every instruction set.
cpu_kernels = {
  'products': files(
    'cpu/attention/fused.cpp',
    'cpu/attention/one_query.cpp',
    'cpu/attention/rope.cpp',
    'cpu/gemm/gemm.cpp',
    'cpu/gemm/integer_gemm.cpp',
    'cpu/gemm/microkernel.cpp',
    'cpu/gemm/one_row.cpp',
    'cpu/gemm/one_row_codes.cpp',
    'cpu/gemm/pairs.cpp',
    'cpu/gemm/sums.cpp',
    'cpu/gemm/thin.cpp',
  ),
  'elements': files(
    'cpu/codec.cpp',
    'cpu/device.cpp',
    'cpu/digest.cpp',
    'cpu/elements.cpp',
    'cpu/norm.cpp',
    'cpu/packing.cpp',
    'cpu/rows.cpp',
    'cpu/scale_search.cpp',
    'cpu/scaling.cpp',
  ),
}
if not get_option('engine_only')
  subdir('reference')
endif

# Defines guardbit_interface, of kernels/plugins.h. Preprocessing follows the includes and drops comments.
interface_stamp = custom_target(
  'interface_stamp',
  input: ['kernels/kernels.h', 'kernels/element_math.h'],
  output: 'interface_stamp.cpp',
  depfile: 'interface_stamp.d',
  command: [
    ['bash', '-e', '-o', 'pipefail', '-c'],
    'sum=$("${@:2}" | cksum); printf "$0" "$sum" > "$1"',
    'extern "C" __attribute__((visibility("default"))) const char guardbit_interface[] = "%s";',
    '@OUTPUT@',
    [cpp.cmd_array(), '-std=c++20', '-E', '-P', '-w', '-I' + meson.project_source_root()],
    ['-MMD', '-MF', '@DEPFILE@', '-MT', '@OUTPUT@', '-include', '@INPUT0@', '-xc++', '@INPUT1@'],
  ],
)
sources += interface_stamp
