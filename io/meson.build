sources += files(
  'files.cpp',
  'http.cpp',
  'json.cpp',
  'json_object.cpp',
  'safetensors.cpp',
  'unicode.cpp',
)
