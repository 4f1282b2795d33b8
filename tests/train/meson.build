suites += {'data': files('data_test.cpp')}
