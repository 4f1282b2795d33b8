suites += {'models': files(
  'adapter_test.cpp',
  'model_files_test.cpp',
  'transformer_test.cpp',
)}
suites += {'hub': files('hub_test.cpp')}
suites += {'tokenizer': files('tokenizer_test.cpp')}
