cli_sources = files(
  'console.cpp',
  'flags.cpp',
  'inspect.cpp',
  'main.cpp',
  'train.cpp',
)
