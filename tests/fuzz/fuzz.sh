#!/usr/bin/env bash
# fuzz.sh [SECONDS [PARSER...]]: fuzzes each parser in turn, and stops at the first find.
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-600}
parsers=("${@:2}")
[ ${#parsers[@]} -gt 0 ] || parsers=($(ls tests/fuzz/seeds))
for parser in "${parsers[@]}"; do
  corpus=build-fuzz/corpus/$parser
  mkdir -p "$corpus"
  # Every input becomes files, which are synced, so they are best kept off the disk.
  TMPDIR=/dev/shm OMP_NUM_THREADS=1 GUARDBIT_FUZZ=$parser build-fuzz/tests/fuzz/fuzz \
    -max_total_time="$seconds" -max_len=4096 -timeout=30 -verbosity=0 -print_final_stats=1 \
    -artifact_prefix="$corpus-" "$corpus" "tests/fuzz/seeds/$parser"
  echo "$parser: nothing found in $seconds s"
done
