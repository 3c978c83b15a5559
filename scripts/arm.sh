#!/usr/bin/env bash
# Builds for aarch64 and glibc 2.28, and runs C tests under qemu. Usage: arm.sh [TEST...]
source "$(dirname "$0")/common.sh"

scripts/setup.sh arm
top=$(scripts/toolchain.sh aarch64)
configure build-aarch64 --toolchain "$PWD/cmake/portable.cmake" -DWAYPOST_TOOLCHAIN="$top" \
    -DWAYPOST_WERROR=OFF
cmake --build build-aarch64 --target waypost_command "${@:-all}"

say "Hashes that x86-64 wrote, checked on aarch64"
for checkpoint in tests/data/golden/v1/*/; do
    qemu-aarch64 -L "$top"/compiler/aarch64-*/sysroot build-aarch64/waypost verify "$checkpoint"
done
# qemu aborts on a thread in a forked child, and is too slow for every fault in turn. The other two
# count memory, which here includes the emulator's and that of the static libraries.
left_out='^test_(run_processes|faults|soak|mirror_faults)$'
c_tests build-aarch64 --label-exclude slow --exclude-regex "$left_out" \
    --tests-regex "$(IFS='|' && echo "^(${*:-.*})$")"
