#!/usr/bin/env bash
# Builds engine/, ops/ and steps.cpp for aarch64, runs them under qemu, and compares what they print
# with build/tests/arm/steps. `./run arm` calls this, on Debian.
set -euo pipefail
folder=$PWD/build-arm
sysroot=$folder/sysroot
libraries=$sysroot/usr/lib/aarch64-linux-gnu

# Unpacked here, since installing another architecture's packages can upgrade the system's libc.
if [ ! -d "$sysroot" ]; then
  mkdir -p "$folder/apt/lists/partial"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$folder/apt"
    -o Dir::State::lists="$folder/apt/lists" -o Dir::State::status=/dev/null)
  "${apt[@]}" update
  (cd "$folder/apt" && "${apt[@]}" download libeigen3-dev libfmt-dev 'libfmt[0-9]*' libhwy-dev 'libhwy1*' libxxhash-dev)
  for package in "$folder"/apt/*.deb; do dpkg -x "$package" "$sysroot"; done
fi

if [ ! -e "$folder/build.ninja" ]; then
  cat >"$folder/cross.ini" <<INI
[binaries]
cpp = 'aarch64-linux-gnu-g++'
ar = 'aarch64-linux-gnu-ar'
strip = 'aarch64-linux-gnu-strip'
pkgconfig = 'pkg-config'
[properties]
sys_root = '$sysroot'
pkg_config_libdir = ['$libraries/pkgconfig', '$sysroot/usr/share/pkgconfig']
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
INI
  meson setup "$folder" --cross-file "$folder/cross.ini" -Dengine_only=true
fi
ninja -C "$folder" -j "$(nproc)" tests/arm/steps

build/tests/arm/steps >"$folder/native.txt"
for isa in neon scalar; do
  GUARDBIT_ISA=$isa qemu-aarch64 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH="$libraries" \
    "$folder/tests/arm/steps" | diff "$folder/native.txt" -
done
echo "$(grep -c weights "$folder/native.txt") presets are bitwise identical on aarch64."
