configure_file(
  input: 'torch_peer.h.in',
  output: 'torch_peer.h',
  configuration: {'SCRIPT': import('fs').read('../python/guardbit/torch/_peer.py')},
)
configure_file(
  input: 'samples.h.in',
  output: 'samples.h',
  configuration: {
    'TEXT': import('fs').read('../samples/text.txt'),
    'OPPOSITES': import('fs').read('../samples/opposites.jsonl'),
  },
)
cli_sources = files(
  'bench.cpp',
  'commands.cpp',
  'compare.cpp',
  'console.cpp',
  'diagnose.cpp',
  'eval.cpp',
  'flags.cpp',
  'formats.cpp',
  'generate.cpp',
  'inspect.cpp',
  'jobs.cpp',
  'lesson.cpp',
  'merge.cpp',
  'models.cpp',
  'profile.cpp',
  'replay.cpp',
  'samples.cpp',
  'train.cpp',
)
