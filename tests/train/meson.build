suites += {'data': files('data_test.cpp', 'rows_test.cpp')}
suites += {'optimizer': files('optimizer_test.cpp')}
