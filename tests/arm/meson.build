# `./run arm` builds this for two CPUs, and compares what they print.
optimizer_sources = files(
  '../../dist/group.cpp',
  '../../dist/layout.cpp',
  '../../dist/shards.cpp',
  '../../train/optimizers/adamw.cpp',
  '../../train/optimizers/moment.cpp',
  '../../train/optimizers/optimizer.cpp',
  '../../train/optimizers/rule.cpp',
  '../../train/optimizers/whole_tensors.cpp',
)
executable(
  'steps',
  'steps.cpp',
  get_option('engine_only') ? optimizer_sources : [],
  dependencies: deps,
  include_directories: root,
  link_with: get_option('engine_only') ? core : [library, core],
  # Dropping what is never called drops the need for the rest of dist/.
  cpp_args: '-ffunction-sections',
  link_args: '-Wl,--gc-sections',
  build_by_default: false,
)
