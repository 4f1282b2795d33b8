suites += {'microscope': files('faults_test.cpp', 'microscope_test.cpp', 'verdicts_test.cpp')}
suites += {'workload': files('turns_test.cpp', 'workload_test.cpp')}
