names = ['commands', 'compare', 'formats', 'inputs', 'microscope', 'mishaps', 'outputs', 'profile']
names += ['layers', 'optimizers', 'quantised', 'releases', 'replay', 'rows', 'saved_models']
names += ['bench', 'stopping', 'threads', 'training']
env = {'GUARDBIT': program.full_path()}
if get_option('b_sanitize') == 'none'
  # Under a sanitizer a lesson trains for too long, and memory is not what the plan expects.
  names += ['lessons', 'plan']
else
  # Open MPI leaks, so mpirun turns the leak check off in the ranks that it starts, and only there.
  env += {'OMPI_MCA_mca_base_env_list': 'LSAN_OPTIONS=detect_leaks=0'}
endif
foreach name : names
  test(
    name,
    find_program('python3'),
    args: ['-B', '-m', 'unittest', 'test_' + name],
    workdir: meson.current_source_dir(),
    env: env,
    depends: program,
    timeout: 1200,
    priority: name == 'lessons' ? 1 : 0,
  )
endforeach
