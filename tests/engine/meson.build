suites += {'engine': files(
  'defined_test.cpp',
  'files_test.cpp',
  'formats_test.cpp',
  'numbers_test.cpp',
  'recipe_test.cpp',
  'scales_test.cpp',
  'tape_test.cpp',
  'tensor_test.cpp',
)}
