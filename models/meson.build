sources += files(
  'adapter.cpp',
  'compressed/activations.cpp',
  'compressed/matrices.cpp',
  'compressed/schemes.cpp',
  'config.cpp',
  'generate.cpp',
  'generation_config.cpp',
  'hub/download.cpp',
  'hub/hub.cpp',
  'lora.cpp',
  'merge.cpp',
  'model.cpp',
  'pattern.cpp',
  'stored_tensors.cpp',
  'tokenizer/bpe.cpp',
  'tokenizer/files.cpp',
  'tokenizer/settings.cpp',
  'tokenizer/tokenizer.cpp',
  'transformer.cpp',
)
# Each family has an Attention and an Mlp of its own.
apart += files('families/gpt2.cpp', 'families/gpt_neox.cpp', 'families/llama.cpp')
