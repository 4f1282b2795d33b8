# `./run arm` builds this for two CPUs, and compares what they print.
executable(
  'steps',
  'steps.cpp',
  get_option('engine_only') ? ['../../train/optimizers/optimizer.cpp', '../../train/optimizers/adamw.cpp'] : [],
  dependencies: deps,
  include_directories: root,
  link_with: get_option('engine_only') ? core : [library, core],
  # Dropping what is never called drops the optimizer's need for dist/.
  cpp_args: '-ffunction-sections',
  link_args: '-Wl,--gc-sections',
  build_by_default: false,
)
