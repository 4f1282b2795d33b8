#!/usr/bin/env bash
# Installs the last commit by each route that the docs give, outside the checkout, and runs the
# result. Each route is a whole build. `./run routes [NAME...]` calls this.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# More arguments for pip, such as --config-settings=setup-args=-Dcuda=disabled.
read -ra pip_arguments <<<"${GUARDBIT_PIP_ARGUMENTS:-}"

# use_package WHAT_PIP_INSTALLS
use_package() {
  python3 -m venv venv
  venv/bin/pip install -q "$1" nbclient ipykernel "${pip_arguments[@]}"
  for ranks in 1 2; do
    venv/bin/guardbit train --model tiny --data "$checkout/samples/text.txt" --steps 2 --fsdp $ranks
  done
  cp "$checkout/examples/tour.ipynb" .
  PATH=$PWD/venv/bin:$PATH jupyter execute tour.ipynb
}

wheel() {
  git clone -q "$checkout" source
  source/run wheel
  mv source/build-wheel/*.whl . && rm -rf source
  use_package ./*.whl
}

from_git() { use_package "git+file://$checkout"; }

subproject() {
  cp "$checkout"/tests/install/{main.cpp,meson.build} .
  git clone -q "$checkout" subprojects/guardbit
  meson setup build --force-fallback-for=guardbit -Dguardbit:cuda=disabled
  ninja -C build -j "$(nproc)" slopes
  build/slopes | diff - <(printf '2\n4\n6.1875\n')
}

from_conda() {
  git clone -q "$checkout" source
  micromamba create -y -q -p "$PWD/environment" -f source/environment.yml
  micromamba run -p "$PWD/environment" source/run test
}

[ $# -gt 0 ] || set -- wheel git subproject conda
for route in "$@"; do
  echo "== $route"
  mkdir "$scratch/$route" && cd "$scratch/$route"
  case $route in
    wheel | subproject) $route ;;
    git | conda) from_$route ;;
    *) echo "There is no route \"$route\". Use wheel, git, subproject or conda." >&2 && exit 2 ;;
  esac
done
echo "$# passed, 0 failed"
