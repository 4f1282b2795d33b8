# For systems other than Debian, and for users without root:
#   micromamba create -f environment.yml && micromamba run -n guardbit ./run test
name: guardbit
channels: [conda-forge]
dependencies:
  - cxx-compiler
  - meson
  - ninja
  - pkg-config
  - libhwy
  - eigen
  - fmt
  - nlohmann_json
  - cli11
  - tomlplusplus
  - pcre2
  - libutf8proc
  - libcurl
  - openssl
  - zlib
  # libcurl's pkg-config file needs this.
  - zstd
  - xxhash
  - libiconv
  - libarchive
  - libboost-headers
  - openmpi
  - catch2=2
  - benchmark
  # For `pip install .`
  - python
  - pip
