#!/usr/bin/env bash
# Builds the given targets, or all, in build/. Usage: build.sh [--python] [TARGET...]
source "$(dirname "$0")/common.sh"

options=()
scripts/setup.sh build
if [[ ${1:-} == --python ]]; then
    shift
    scripts/setup.sh test
    options=(-DWAYPOST_PYTHON=ON -DPython_EXECUTABLE="$PWD/.venv/bin/python")
fi
configure build "${options[@]}"
cmake --build build --target "${@:-all}"
