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
  # These builds do without ICU, which is 35 MB and needs a new libstdc++.
  - libcurl=8.21.0=hcf29cc6_1
  - libxml2=2.15.4=ha7a5771_1
  - openssl
  - zlib
  - zstd
  - xxhash
  - libiconv
  # Its other build has GPL code in it.
  - libarchive=*=lgpl*
  - libboost-headers
  - openmpi
  - pip: [meson-python, lief>=0.17, auditwheel, wheel]
