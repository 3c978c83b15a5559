#!/usr/bin/env bash
# Builds and runs the C tests under sanitizers. Usage: sanitize.sh address,undefined|thread
source "$(dirname "$0")/common.sh"

folder=build-${1%%,*}
scripts/setup.sh build
say "The C tests with -fsanitize=$1"
configure "$folder" -DWAYPOST_SANITIZE="$1" -DCMAKE_C_FLAGS_RELEASE=-O1
cmake --build "$folder"

# Tests ask for absurd sizes on purpose, and fork. A child starts threads of its own, and TSan takes
# its parent's for leaks; test_faults counts the real ones.
export ASAN_OPTIONS=allocator_may_return_null=1
export TSAN_OPTIONS=allocator_may_return_null=1:halt_on_error=1:die_after_fork=0:atexit_sleep_ms=0
TSAN_OPTIONS+=:report_thread_leaks=0
export UBSAN_OPTIONS=print_stacktrace=1
c_tests "$folder" --label-exclude slow
