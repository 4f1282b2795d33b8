sources += files(
  'agreement.cpp',
  'bounded.cpp',
  'cases.cpp',
  'evaluate.cpp',
  'formulas.cpp',
  'gpu_products.cpp',
  'kernel_checks.cpp',
  'layer_cases.cpp',
  'selftest.cpp',
  'sums.cpp',
)
