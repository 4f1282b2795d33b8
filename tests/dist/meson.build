suites += {'threads': files('threads_test.cpp')}

mpirun = find_program('mpirun', required: get_option('mpi'))
if not mpi.found() or not mpirun.found()
  subdir_done()
endif

# Open MPI's settings for more ranks than cores, perhaps as root. It never frees what it starts with.
one_host = {
  'OMPI_ALLOW_RUN_AS_ROOT': '1',
  'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1',
  'OMPI_MCA_rmaps_base_oversubscribe': '1',
  'OMPI_MCA_hwloc_base_binding_policy': 'none',
  'OMPI_MCA_pml': 'ob1',
  'OMPI_MCA_btl': 'self,vader',
  'OMPI_MCA_orte_allowed_exit_without_sync': '1',
  'PRTE_MCA_prte_allowed_exit_without_sync': '1',
  'PRTE_MCA_rmaps_default_mapping_policy': ':oversubscribe',
  'ASAN_OPTIONS': 'detect_leaks=0',
}
shared_tests = static_library(
  'rank_tests',
  'group_test.cpp',
  'ranks.cpp',
  'shards_test.cpp',
  'split_test.cpp',
  dependencies: [catch2, guardbit],
  override_options: test_options,
)
test_mpi = executable(
  'test_mpi',
  'over_mpi.cpp',
  'replay_test.cpp',
  link_whole: shared_tests,
  dependencies: testing,
  override_options: test_options,
)
test_jobs = executable(
  'test_jobs',
  'job_test.cpp',
  dependencies: testing,
  override_options: test_options,
)
on_ranks = {'mpi': [test_mpi]}

if nccl.found() and is_variable('simulated_gpu')
  test_nccl = executable(
    'test_nccl',
    'over_nccl.cpp',
    nccl_sources,
    link_whole: shared_tests,
    link_with: simulated_gpu,
    link_args: ['-Wl,--wrap=cudaEventRecord', '-Wl,--wrap=cudaStreamSynchronize', '-Wl,--wrap=cudaStreamWaitEvent'],
    dependencies: [testing, nccl.partial_dependency(compile_args: true, includes: true)],
    override_options: test_options,
  )
  on_ranks += {
    'nccl': [test_nccl, '~[alone]~[cpu]'],
    'nccl ends': [test_nccl, '[alone]~[hangs]'],
    'nccl ends the process if aborting hangs': [test_nccl, '[hangs]'],
  }
endif

foreach name, command : on_ranks
  test(
    name,
    mpirun,
    args: ['-n', '4', command],
    env: one_host,
    depends: transport_modules,
    timeout: 1200,
  )
endforeach
test('jobs', test_jobs, env: one_host, depends: [program, transport_modules], timeout: 1200)
