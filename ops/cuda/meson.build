# The CUDA back end is a plugin beside the program, which loads it only for --device cuda.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
cuda = dependency(
  'cuda',
  modules: ['cudart', 'cublasLt'],
  include_type: 'system',
  required: nvcc.found() ? get_option('cuda') : false,
)
cuda_host_sources = files(
  'backend.cpp',
  'blas.cpp',
  'gemm.cpp',
  'stream.cpp',
)

# The driver does not start under AddressSanitizer. Such a build tests the kernels on the host.
if not nvcc.found() or not cuda.found() or get_option('b_sanitize') != 'none'
  subdir_done()
endif

nvcc_args = [
  '-std=c++20',
  '-O2',
  # As on the CPU: a product is fused with a sum only where the source says fma.
  '--fmad=false',
  '--expt-relaxed-constexpr',
  # math::power_of_two takes a negative exponent wrapped, on purpose.
  '--diag-suppress=68',
  '-Xcompiler=-fPIC,-fvisibility=hidden',
  '-Xptxas=--warn-on-spills,--warn-on-local-memory-usage',
  '-I' + meson.project_source_root(),
]
# The kernels use nothing newer than 8.0, so one PTX serves that and every later chip.
from_80 = ['compute_80']
foreach architecture : get_option('gpu_architectures')
  if architecture.to_int() < 80
    nvcc_args += '-gencode=arch=compute_75,code=sm_' + architecture
  else
    from_80 += 'sm_' + architecture
  endif
endforeach
nvcc_args += '-gencode=arch=compute_80,code=[' + ','.join(from_80) + ']'

cuda_kernels = custom_target(
  'cuda_kernels',
  input: 'kernels/kernels.cu',
  output: ['kernels.o', 'warnings.txt'],
  depfile: 'kernels.d',
  # The warnings are kept for a test. As errors they would stop users of another nvcc.
  command: [
    ['bash', '-o', 'pipefail', '-c', '"$@" 2>&1 | tee "$0"', '@OUTPUT1@'],
    [nvcc, nvcc_args, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT0@'],
  ],
)
cuda_module = shared_module(
  'guardbit-cuda',
  cuda_host_sources,
  cuda_kernels[0],
  interface_stamp,
  include_directories: root,
  implicit_include_directories: false,
  dependencies: [cuda, fmt],
  gnu_symbol_visibility: 'hidden',
  override_options: ['unity=off'],
  install: true,
  install_dir: get_option('prefix') / 'lib' / 'guardbit',
)
