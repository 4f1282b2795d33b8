sources += files(
  'files.cpp',
)
