names = ['commands', 'compare', 'formats', 'inputs', 'microscope', 'mishaps', 'outputs', 'profile']
names += ['releases', 'rows', 'saved_models', 'stopping', 'training']
# A lesson takes no input, and trains for too long to run under a sanitizer.
names += get_option('b_sanitize') == 'none' ? ['lessons'] : []
foreach name : names
  test(
    name,
    find_program('python3'),
    args: ['-B', '-m', 'unittest', 'test_' + name],
    workdir: meson.current_source_dir(),
    env: {'GUARDBIT': program.full_path()},
    depends: program,
    timeout: 1200,
    priority: name == 'lessons' ? 1 : 0,
  )
endforeach
