names = ['commands', 'compare', 'formats', 'inputs', 'microscope', 'mishaps', 'outputs', 'profile']
names += ['layers', 'optimizers', 'quantised', 'releases', 'replay', 'rows', 'saved_models']
names += ['bench', 'stopping', 'threads', 'training']
# Under a sanitizer a lesson trains for too long, and memory is not what the plan expects.
names += get_option('b_sanitize') == 'none' ? ['lessons', 'plan'] : []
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
