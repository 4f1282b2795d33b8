sources += files(
  'adapter.cpp',
  'config.cpp',
  'generate.cpp',
  'json.cpp',
  'layout.cpp',
  'lora.cpp',
  'merge.cpp',
  'model.cpp',
  'safetensors.cpp',
  'settings.cpp',
  'transformer.cpp',
)
