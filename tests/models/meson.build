suites += {'models': files(
  'adapter_test.cpp',
  'model_files_test.cpp',
  'transformer_test.cpp',
)}
