suites += {'microscope': files('faults_test.cpp', 'microscope_test.cpp', 'verdicts_test.cpp')}
suites += {'workload': files('workload_test.cpp')}
