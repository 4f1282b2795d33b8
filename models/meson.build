sources += files(
  'json.cpp',
)
