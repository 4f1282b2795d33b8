suites += {'ops': files(
  'attention_test.cpp',
  'blocks_test.cpp',
  'ops_test.cpp',
  'products_test.cpp',
  'scaled_linear_test.cpp',
  'selftest_test.cpp',
  'sums_test.cpp',
  'tiles_test.cpp',
)}
