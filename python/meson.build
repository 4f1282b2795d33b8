# The package is laid out in the build folder as it is when installed, so BUILD/python can be put on
# PYTHONPATH. A wheel takes what has the tag below, and nothing else.
python = import('python').find_installation(get_option('python'), pure: false)
package_dir = python.get_install_dir() / 'guardbit'
package_tag = 'python-runtime'

nanobind_dir = run_command(python, '-m', 'nanobind', '--include_dir', check: true).stdout().strip()
# As flags, since Meson refuses such a folder inside the checkout, where a user's .venv may be.
nanobind_args = [
  '-isystem' + nanobind_dir,
  '-isystem' + nanobind_dir / '../ext/robin_map/include',
  '-fno-strict-aliasing',
]
# From Python 3.12 on, one build serves every later Python too.
has_stable_abi = python.language_version().version_compare('>=3.12') and python.get_variable('Py_GIL_DISABLED', 0) != 1
if has_stable_abi
  nanobind_args += '-DPy_LIMITED_API=0x030C0000'
endif
nanobind = declare_dependency(
  compile_args: nanobind_args,
  link_with: static_library(
    'nanobind',
    nanobind_dir / '../src/nb_combined.cpp',
    cpp_args: [nanobind_args, '-DNDEBUG', '-DNB_COMPACT_ASSERTIONS'],
    dependencies: python.dependency(include_type: 'system'),
    gnu_symbol_visibility: 'hidden',
    override_options: ['optimization=1', 'warning_level=0', 'unity=off'],
  ),
  dependencies: python.dependency(include_type: 'system'),
)

extension_sources = files(
  'built_in.cpp',
  'dlpack.cpp',
  'hosting.cpp',
  'module.cpp',
  'ops.cpp',
  'own_model.cpp',
  'pytorch.cpp',
  'rule.cpp',
  'steps.cpp',
)
subdir('guardbit')
