#!/usr/bin/env bash
# Builds the source package, and from that a wheel for glibc 2.28 or later that needs no other
# library. Usage: wheel.sh FOLDER [x86_64|aarch64]
source "$(dirname "$0")/common.sh"

machine=${2:-x86_64}
scripts/setup.sh wheel
top=$(scripts/toolchain.sh "$machine")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m build --sdist --outdir "$work" .
mkdir "$work/source"
tar --extract --file "$work"/*.tar.gz --strip-components 1 --directory "$work/source"
cp -r "$top/licenses" "$work/source/bundled"
_PYTHON_HOST_PLATFORM=linux-$machine python -m build --wheel --outdir "$work" \
    --config-setting "cmake.define.CMAKE_TOOLCHAIN_FILE=$PWD/cmake/portable.cmake" \
    --config-setting "cmake.define.WAYPOST_TOOLCHAIN=$top" \
    --config-setting "cmake.define.Python_INCLUDE_DIR=$top/python/include/python3.11" \
    --config-setting "wheel.license-files=LICENSE;bundled/*" "$work/source"
auditwheel repair --plat auto --wheel-dir "$work/repaired" "$work"/*.whl
compgen -G "$work/repaired/*-manylinux_2_28_$machine.whl" >/dev/null ||
    die "The wheel needs more than glibc 2.28."
abi3audit --strict --summary "$work"/repaired/*.whl

mkdir -p "$1"
rm -f "$1"/waypost-*_"$machine".whl "$1"/waypost-*.tar.gz
mv "$work"/repaired/*.whl "$work"/*.tar.gz "$1"
say "Built" "$1"/waypost-*
