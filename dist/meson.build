sources += files(
  'fsdp.cpp',
  'group.cpp',
  'layout.cpp',
  'shards.cpp',
  'split.cpp',
  'threads.cpp',
)
plumbing += files(
  'job.cpp',
  'launch.cpp',
  'signals.cpp',
)

# Each transport is a plugin beside the program, so that a run on one rank loads neither library.
transport_modules = []
mpi = dependency('mpi', language: 'cpp', required: get_option('mpi'), include_type: 'system')
if mpi.found()
  transport_modules += shared_module(
    'guardbit-mpi',
    'mpi.cpp',
    cpp_args: ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX'],
    include_directories: root,
    dependencies: [mpi, fmt],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: get_option('prefix') / 'lib' / 'guardbit',
  )
endif

nccl = dependency(
  'cuda',
  modules: ['cudart', 'nccl'],
  include_type: 'system',
  required: cuda.found() ? get_option('nccl') : false,
)
nccl_sources = files('nccl.cpp')
if nccl.found() and is_variable('cuda_module')
  transport_modules += shared_module(
    'guardbit-nccl',
    nccl_sources,
    include_directories: root,
    dependencies: [nccl, fmt, dependency('threads')],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: get_option('prefix') / 'lib' / 'guardbit',
  )
endif
