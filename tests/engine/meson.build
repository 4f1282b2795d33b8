suites += {'engine': files(
  'files_test.cpp',
)}
