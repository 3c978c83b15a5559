#!/usr/bin/env bash
# Builds the source package, then from that a wheel which carries the libraries that it needs.
# Usage: wheel.sh FOLDER
source "$(dirname "$0")/common.sh"

scripts/setup.sh build
scripts/setup.sh wheel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m build --outdir "$work" --config-setting cmake.define.WAYPOST_STATIC_EXPAT=ON .
auditwheel repair --wheel-dir "$work/repaired" "$work"/*.whl
abi3audit --strict --summary "$work"/repaired/*.whl

mkdir -p "$1"
rm -f "$1"/waypost-*.whl "$1"/waypost-*.tar.gz
mv "$work"/repaired/*.whl "$work"/*.tar.gz "$1"
say "Built" "$1"/waypost-*
