bindings = static_library(
  'bindings',
  extension_sources,
  cpp_args: version_define,
  include_directories: root,
  dependencies: [deps, nanobind],
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['optimization=0'],
)
extension = shared_module(
  '_engine',
  name_prefix: '',
  name_suffix: has_stable_abi ? 'abi3.so' : python.get_variable('EXT_SUFFIX').substring(1),
  link_whole: optimised_first + bindings,
  link_with: commands,
  dependencies: [deps, nanobind],
  # Another copy of the engine in the process must not be confused with this one.
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / '../exports.map',
  install: true,
  install_tag: package_tag,
  install_dir: package_dir,
)

copies = []
foreach name : [
  '__init__.py',
  '__main__.py',
  '_ambient.py',
  '_arrays.py',
  '_commands.py',
  '_engine.pyi',
  '_formats.py',
  '_functions.py',
  '_graph.py',
  '_indexing.py',
  '_jinja.py',
  '_numpy.py',
  '_program.py',
  '_rows.py',
  '_tensor.py',
  'prepare.py',
  'py.typed',
]
  copies += import('fs').copyfile(
    name,
    install: true,
    install_dir: package_dir,
    install_tag: package_tag,
  )
endforeach
subdir('nn')
subdir('torch')
# All but the program, which only the commands need.
alias_target('importable', extension, copies)

subdir('bin')
subdir('lib/guardbit')
