# The CUDA back end without a GPU. It needs the toolkit's headers, and none of its libraries.
if not cuda.found()
  subdir_done()
endif
cuda_headers = cuda.partial_dependency(compile_args: true, includes: true)

simulated_gpu = static_library(
  'simulated_gpu',
  cuda_host_sources,
  'cublas.cpp',
  'fibers.cpp',
  'kernels.cpp',
  'runtime.cpp',
  'tallies.cpp',
  # First, so that its hardware.h is the one that the kernels find.
  include_directories: [include_directories('host'), root],
  implicit_include_directories: false,
  dependencies: [cuda_headers, eigen, fmt],
  cpp_args: ['-fno-strict-aliasing', '-Wno-unknown-pragmas'],
  override_options: ['optimization=1', 'unity=off'],
)
test_cuda = executable(
  'test_cuda',
  'backend_test.cpp',
  'casts_test.cpp',
  'traffic_test.cpp',
  'training_test.cpp',
  cpp_args: '-DGUARDBIT_CUDA_MANUAL="@0@"'.format(meson.project_source_root() / 'docs/explanation/cuda.md'),
  link_with: simulated_gpu,
  dependencies: [testing, cuda_headers],
  override_options: test_options,
)
test('cuda', test_cuda, timeout: 1200, priority: 1)
test('cuda traffic', test_cuda, args: '[traffic]')

simulated_module = shared_module(
  'simulated-cuda',
  interface_stamp,
  link_whole: simulated_gpu,
  dependencies: fmt,
)
test(
  'cuda commands',
  find_program('python3'),
  args: [files('commands_test.py'), program, simulated_module, interface_stamp],
  timeout: 600,
)

# AddressSanitizer sees an overrun at once, and the simulator only when the memory is freed.
overrun = 'a kernel wrote past the end of an allocation'
if get_option('b_sanitize').contains('address')
  overrun = 'AddressSanitizer: use-after-poison'
endif
# Each planted fault must be reported as what it is: a crash for another reason is no catch.
foreach fault, case : {
  'overrun': ['[product]', overrun],
  'barrier': ['[barrier]', 'sum .* element .* got .* expected'],
  'transpose': ['[product]', 'matmul .* element .* got .* expected'],
}
  test(
    'cuda catches a planted ' + fault,
    find_program('bash'),
    args: ['-c', '"$0" "$1" --abort 2>&1 | tr -s "\n " " " | grep -E "$2"', test_cuda, case],
    env: {'GUARDBIT_PLANT': fault},
  )
endforeach

if is_variable('cuda_kernels')
  test(
    'cuda kernels compile with no register spills',
    find_program('diff'),
    args: ['/dev/null', cuda_kernels[1]],
  )
endif
