project(
  'guardbit',
  'cpp',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: [
    'cpp_std=c++20',
    'optimization=2',
    'debug=false',
    'warning_level=2',
    # A target's files are compiled as one, since they share most of their headers and templates.
    'unity=on',
    'unity_size=100',
  ],
)

cpp = meson.get_compiler('cpp')
# Equal results on every CPU: a product is fused with a sum only where the source says fma. Code
# that includes the headers needs this too.
same_bits = '-ffp-contract=off'
add_project_arguments(
  same_bits,
  # Neither changes a value. They let branch-free element math become vector code.
  '-fno-math-errno',
  '-fno-trapping-math',
  # For `#pragma omp simd`, which needs no OpenMP runtime.
  '-fopenmp-simd',
  # Designated initialisers leave fields at their defaults on purpose.
  '-Wno-missing-field-initializers',
  language: 'cpp',
)

root = include_directories('.')
eigen = dependency('eigen3', include_type: 'system')
fmt = dependency('fmt')
deps = [
  eigen,
  fmt,
  dependency('threads'),
  dependency('dl'),
  dependency('libhwy', include_type: 'system'),
]
if not get_option('engine_only')
  deps += [
    dependency('nlohmann_json'),
    dependency('libpcre2-8', version: '>=10.40'),
    dependency('libutf8proc'),
    dependency('libcurl', version: '>=7.85'),
    dependency('libcrypto'),
    dependency('libxxhash'),
    dependency('iconv'),
    dependency('libarchive'),
    dependency('zlib'),
    dependency('boost', include_type: 'system', required: false),
  ]
  # Newer Meson does not find a Boost that is headers alone, as conda-forge's is.
  cpp.has_header('boost/version.hpp', dependencies: deps[-1], required: true)
endif

sources = []
subdir('engine')
subdir('ops')
kernels = []
foreach name, group : cpu_kernels
  kernels += static_library(
    'cpu-' + name,
    group,
    # So that ops/cpu/targets.h finds the file being compiled, whose path starts at the build folder.
    cpp_args: '-iquote.',
    include_directories: root,
    dependencies: deps,
  )
endforeach
core = static_library(
  'guardbit-core',
  sources,
  link_whole: kernels,
  include_directories: root,
  dependencies: deps,
  install: true,
)
if get_option('engine_only')
  subdir('tests/arm')
  subdir_done()
endif
subdir('ops/cuda')

version_define = '-DGUARDBIT_VERSION="@0@"'.format(meson.project_version())
parts = []
plumbing = []
foreach folder : ['io', 'dist', 'models', 'train', 'lab']
  sources = []
  subdir(folder)
  parts += static_library(
    'guardbit-' + folder,
    sources,
    cpp_args: version_define,
    include_directories: root,
    dependencies: deps,
    # Optimising instrumented code is slow, and the tests spend their time in the core.
    override_options: get_option('b_sanitize') == 'none' ? [] : ['optimization=0'],
  )
endforeach
# These files have no loop over tensors or text, and compile in half the time this way. They come
# last, because the linker keeps the first copy of an inline function.
parts += static_library(
  'guardbit-plumbing',
  plumbing,
  cpp_args: version_define,
  include_directories: root,
  dependencies: deps,
  override_options: ['optimization=' + (get_option('b_sanitize') == 'none' ? 'g' : '0')],
)
library = static_library('guardbit', link_whole: parts, dependencies: deps, install: true)
guardbit = declare_dependency(
  link_with: [library, core],
  include_directories: root,
  dependencies: deps,
)

# For other projects: the library as a subproject, and as installed.
meson.override_dependency(
  'guardbit',
  declare_dependency(compile_args: same_bits, dependencies: guardbit),
)
import('pkgconfig').generate(
  library,
  libraries: core,
  description: 'Tensors and autograd in the precision that you choose',
  subdirs: 'guardbit',
  extra_cflags: same_bits,
)
# guardbit.h, and all that it includes.
install_headers(
  'guardbit.h',
  'dist/group.h',
  'dist/job.h',
  'dist/layout.h',
  'dist/shards.h',
  'dist/split.h',
  'dist/transport.h',
  'engine/apply.h',
  'engine/context.h',
  'engine/device.h',
  'engine/error.h',
  'engine/formats/defined.h',
  'engine/formats/format.h',
  'engine/formats/quantise.h',
  'engine/math.h',
  'engine/module.h',
  'engine/parallel.h',
  'engine/peers.h',
  'engine/random.h',
  'engine/recipe.h',
  'engine/tape.h',
  'engine/tensor.h',
  'io/files.h',
  'io/json.h',
  'lab/diagnose/diagnose.h',
  'lab/telemetry/telemetry.h',
  'ops/layers.h',
  'ops/linear.h',
  'ops/ops.h',
  'ops/transformer.h',
  'train/field.h',
  'train/optimizers/loss_scaler.h',
  'train/optimizers/moment.h',
  'train/optimizers/optimizer.h',
  'train/optimizers/rule.h',
  'train/optimizers/schedule.h',
  'train/plan.h',
  'train/replay.h',
  'train/run/checkpoint.h',
  'train/run/outputs.h',
  'train/run/run_folder.h',
  'train/run/shard_files.h',
  'train/run/step_hashes.h',
  'train/settings.h',
  'train/step.h',
  'train/train.h',
  'train/workload.h',
  subdir: 'guardbit',
  preserve_path: true,
)
if meson.is_subproject()
  subdir_done()
endif

subdir('cli')
# The Python package runs the commands too, on a model of the user's.
commands = static_library(
  'guardbit-commands',
  cli_sources,
  cpp_args: version_define,
  dependencies: [
    guardbit,
    dependency('CLI11', include_type: 'system'),
    dependency('tomlplusplus', include_type: 'system'),
  ],
  # Nothing here is hot, and its two template libraries compile three times faster this way.
  override_options: ['optimization=0'],
)
# Of an inline function's copies the linker keeps the first, so the optimised code must come first.
optimised_first = [core, library]
program = executable(
  'guardbit',
  link_whole: optimised_first + static_library(
    'main',
    'cli/main.cpp',
    cpp_args: version_define,
    dependencies: deps,
    override_options: ['optimization=0'],
  ),
  link_with: commands,
  dependencies: deps,
  install: true,
)

if get_option('python') != ''
  subdir('python')
endif
if get_option('tests').allowed()
  subdir('bench')
  subdir('examples')
  subdir('tests')
  subdir('tests/arm')
endif
