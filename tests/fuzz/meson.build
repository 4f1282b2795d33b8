# `./run fuzz` builds this in a folder of its own, since libFuzzer needs Clang.
executable(
  'fuzz',
  'fuzz.cpp',
  link_args: '-fsanitize=fuzzer',
  dependencies: guardbit,
  build_by_default: false,
)
