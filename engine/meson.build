sources += files(
  'apply.cpp',
  'context.cpp',
  'files.cpp',
  'module.cpp',
  'parallel.cpp',
  'quantise.cpp',
  'recipe.cpp',
  'tape.cpp',
  'tensor.cpp',
  'text.cpp',
)
