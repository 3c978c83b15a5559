#!/usr/bin/env bash
# Builds and runs the C tests under sanitizers. Usage: sanitize.sh address,undefined|thread
source "$(dirname "$0")/common.sh"

folder=build-${1%%,*}
scripts/setup.sh build
say "The C tests with -fsanitize=$1"
configure "$folder" -DWAYPOST_SANITIZE="$1" -DCMAKE_C_FLAGS_RELEASE=-O1
# TSan has nothing to see in tests that keep to one thread.
left_out=slow_
[[ $1 != thread ]] ||
    left_out+='|cast|crc32c|flipped_bytes|order|pickle|proposals|quantity|retention|rules|schedule'
left_out="^test_($left_out)"
mapfile -t tests < <(basename -s .c tests/c/test_*.c | grep -Ev "$left_out")
cmake --build "$folder" --target "${tests[@]}"

# Tests ask for absurd sizes on purpose, and fork. A child starts threads of its own, and TSan takes
# its parent's for leaks; test_faults counts the real ones.
export ASAN_OPTIONS=allocator_may_return_null=1
export TSAN_OPTIONS=allocator_may_return_null=1:halt_on_error=1:die_after_fork=0:atexit_sleep_ms=0
TSAN_OPTIONS+=:report_thread_leaks=0
export UBSAN_OPTIONS=print_stacktrace=1
c_tests "$folder" --exclude-regex "$left_out"
