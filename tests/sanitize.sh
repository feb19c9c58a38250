#!/usr/bin/env bash
# Tests the C++ core under Clang's sanitizers. It needs neither Python nor torch.
#
#   sanitize.sh build                     builds the core for ASan with UBSan, and for TSan
#   sanitize.sh test                      runs the C++ tests in both, then each fuzzer briefly
#   sanitize.sh fuzz SECONDS [TARGET...]  runs each fuzzer for SECONDS, and keeps its corpus
#
# An input that fails is kept in build/address. Replay it with `multiworld_fuzz --target=NAME FILE`.
# The sanitizers see neither the torch and Python layers nor the NCCL engine, and TSan cannot follow
# memory that is shared through two mappings.
set -euo pipefail
cd "$(dirname "$0")/.."

ADDRESS=build/address
THREAD=build/thread
FUZZER=$ADDRESS/tests/fuzz/multiworld_fuzz
export UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1

# Compiling takes longer than running, so this uses no optimiser and one unity file per folder.
build() {
  local newest
  newest=$(compgen -c clang++- | sort -V | tail -1 || true)
  cmake -S . -B "$1" "${@:2}" -DMULTIWORLD_TESTS=ON --log-level=WARNING \
    -DCMAKE_CXX_COMPILER="${CLANG:-${newest:-clang++}}" -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
    -DCMAKE_PREFIX_PATH="$PWD/build/googletest/usr"
  cmake --build "$1" --parallel "${MAX_JOBS:-$(nproc)}"
}

# fuzz TARGET CORPUS [FLAG...]. An input that fails is kept beside the log.
fuzz() {
  local log=$ADDRESS/$1.log
  if ! $FUZZER "--target=$1" "${@:2}" -max_len=4096 -malloc_limit_mb=16 -timeout=60 \
    "-artifact_prefix=$ADDRESS/$1-" > "$log" 2>&1; then
    tail -80 "$log"
    return 1
  fi
  echo "$1: $(grep DONE "$log")"
}

case ${1:-} in
  build)
    third_party/unpack_googletest.sh build/googletest
    build $ADDRESS -DMULTIWORLD_SANITIZE=address,undefined -DMULTIWORLD_FUZZERS=ON
    build $THREAD -DMULTIWORLD_SANITIZE=thread
    ;;
  test)
    # The simulation has one thread, and its long runs are left to the optimised build.
    MULTIWORLD_SEEDS=0:30 $ADDRESS/tests/cpp/multiworld_tests --gtest_brief=1 \
      --gtest_filter='-Simulation.*Large*:Simulation.FindsPlantedBugs:Simulation.TheCost*'
    $THREAD/tests/cpp/multiworld_tests --gtest_brief=1 --gtest_filter='-Simulation.*'
    rm -rf $ADDRESS/seeded
    for target in $($FUZZER); do
      fuzz "$target" "$ADDRESS/seeded/$target" -seed=1 -runs=5000 -max_total_time=2
    done
    ;;
  fuzz)
    targets=("${@:3}")
    for target in ${targets[*]:-$($FUZZER)}; do
      fuzz "$target" "$ADDRESS/corpus/$target" "-max_total_time=$2"
    done
    ;;
  *)
    sed -n '2,6s/^# \?//p' "$0"
    exit 2
    ;;
esac
