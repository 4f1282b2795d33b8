suites += {'ops': files(
  'ops_test.cpp',
  'selftest_test.cpp',
)}
