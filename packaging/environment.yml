# What `./run wheel` builds with: a compiler for glibc 2.28, and the libraries that the wheel holds.
channels: [conda-forge]
dependencies:
  - gxx=14
  - sysroot_linux-64=2.28
  - meson
  - ninja
  - pkg-config
  - patchelf
  - python=3.12
  - pip
  - nanobind=2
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
  - zstd
  - xxhash
  - libiconv
  # Its other build has GPL code in it.
  - libarchive=*=lgpl*
  - libboost-headers
  - openmpi
  - pip: [meson-python, auditwheel, wheel]
