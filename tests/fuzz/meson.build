# `./run fuzz` builds this. libFuzzer needs Clang, which compiles only the parsers; the rest comes
# from the ordinary libraries. Any file that hands them JSON must be listed too, since the two
# compilers lay its objects out differently.
clang = find_program('clang++-19', 'clang++', required: false)
if not clang.found()
  subdir_done()
endif

sanitizers = ['-fsanitize=fuzzer,address,undefined', '-fno-sanitize-recover=all']
compile = [clang, sanitizers, '-std=c++20', '-O1', '-gline-tables-only', '-w']
compile += [version_define, '-D_GLIBCXX_ASSERTIONS', '-D__SANITIZE_ADDRESS__', '-I' + meson.project_source_root()]
parsers = []
foreach source : [
  'dist/layout.cpp',
  'dist/split.cpp',
  'io/files.cpp',
  'engine/formats/defined.cpp',
  'engine/formats/format.cpp',
  'engine/formats/packing.cpp',
  'engine/formats/quantise.cpp',
  'engine/recipe.cpp',
  'engine/roles.cpp',
  'engine/tensor.cpp',
  'engine/text.cpp',
  'models/adapter.cpp',
  'models/tokenizer/bpe.cpp',
  'models/config.cpp',
  'models/families/gpt2.cpp',
  'models/families/gpt_neox.cpp',
  'models/families/llama.cpp',
  'models/generation_config.cpp',
  'io/json.cpp',
  'io/safetensors.cpp',
  'io/json_object.cpp',
  'models/tokenizer/tokenizer.cpp',
  'models/tokenizer/files.cpp',
  'models/tokenizer/settings.cpp',
  'io/unicode.cpp',
  'ops/cpu/memory.cpp',
  'tests/fuzz/fuzz.cpp',
  'train/run/checkpoint.cpp',
  'train/data/chat_template.cpp',
  'train/data/columns.cpp',
  'train/data/dataset.cpp',
  'train/data/examples.cpp',
  'train/data/layouts.cpp',
  'train/data/questions.cpp',
  'train/data/read_text.cpp',
  'train/data/rows.cpp',
  'train/data/table.cpp',
  'train/data/token_store.cpp',
  'train/run/machine.cpp',
  'train/run/paths.cpp',
  'train/run/provenance.cpp',
  'train/run/run_folder.cpp',
  'train/settings.cpp',
  'train/run/shard_files.cpp',
]
  parsers += custom_target(
    input: meson.project_source_root() / source,
    output: source.underscorify() + '.o',
    depfile: source.underscorify() + '.d',
    command: compile + ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach
custom_target(
  'fuzz',
  input: [parsers, library, core],
  output: 'fuzz',
  # The libraries have the parsers too. The linker keeps the first copy, which is Clang's.
  command: [clang, sanitizers, '@INPUT@', '-Wl,--allow-multiple-definition', '-o', '@OUTPUT@']
  + ['-lfmt', '-lhwy', '-lpcre2-8', '-lutf8proc', '-lxxhash', '-larchive', '-lz', '-lcurl', '-lcrypto'],
)
