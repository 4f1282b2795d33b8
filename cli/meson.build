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
  'commands.cpp',
  'console.cpp',
  'flags.cpp',
  'jobs.cpp',
  'models.cpp',
  'profile.cpp',
  'commands/bench.cpp',
  'commands/compare.cpp',
  'commands/diagnose.cpp',
  'commands/eval.cpp',
  'commands/formats.cpp',
  'commands/generate.cpp',
  'commands/inspect.cpp',
  'commands/lesson.cpp',
  'commands/merge.cpp',
  'commands/replay.cpp',
  'commands/samples.cpp',
  'commands/train.cpp',
)
