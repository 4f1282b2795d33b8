catch2 = dependency('catch2', version: '<3', required: get_option('tests'), include_type: 'system')
if not catch2.found()
  subdir_done()
endif

# Tests spend their time in the library, so their own code is built for a short compile.
test_options = ['optimization=0']
test_main = static_library(
  'test_main',
  'support/main.cpp',
  dependencies: [catch2, guardbit],
  override_options: test_options,
)
testing = declare_dependency(link_whole: test_main, dependencies: [catch2, guardbit])

suites = {}
subdir('engine')
subdir('ops')
subdir('models')
subdir('train')
subdir('lab')
subdir('cli')
subdir('cuda')
subdir('dist')
subdir('fuzz')

executable(
  'replay',
  ['peers/replay.cpp', '../python/ops.cpp'],
  dependencies: guardbit,
  override_options: test_options,
)

foreach name, suite : suites
  runner = executable('test_' + name, suite, dependencies: testing, override_options: test_options)
  # The longest start first, so that no core idles at the end.
  test(name, runner, timeout: 1200, priority: name == 'microscope' ? 1 : 0)
endforeach
