# Each checks its own result, so each is a test too.
foreach name : ['lion', 'mlp', 'moe', 'new_op', 'observer']
  example = executable(name, name + '.cpp', dependencies: guardbit, override_options: ['optimization=0'])
  test('example ' + name, example, timeout: 120)
endforeach
