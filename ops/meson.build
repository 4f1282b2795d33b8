sources += files(
  'layers.cpp',
)
