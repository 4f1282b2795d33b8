google_benchmark = dependency('benchmark', required: false, include_type: 'system')
if google_benchmark.found()
  executable('kernels', 'kernels.cpp', dependencies: [guardbit, google_benchmark])
endif
