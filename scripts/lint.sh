#!/usr/bin/env bash
# Runs every linter, also after one has failed.
source "$(dirname "$0")/common.sh"

scripts/setup.sh lint
failed=()

check() {
    say "$1"
    "${@:2}" || failed+=("$1")
}

sources() {
    git ls-files -z --cached --others --exclude-standard -- "$@"
}

format() {
    sources '*.c' '*.h' | xargs -0 clang-format --dry-run -Werror
}

# The extra paths serve the files that build/ does not compile, such as the fuzz targets.
tidy() {
    local extra=() flag
    for flag in -Iinclude -Isrc $(pkg-config --cflags-only-I ompi-c); do
        [[ $flag == -I/* ]] || flag=-I$PWD/${flag#-I}
        extra+=("--extra-arg=$flag")
    done
    sources '*.c' | xargs -0 -n 4 -P "$(nproc)" clang-tidy --quiet -p build "${extra[@]}" 2>&1 |
        sed '/^[0-9]* warnings* generated/d'
}

check clang-format format
check "ruff check" ruff check --quiet
check "ruff format" ruff format --check --quiet
check mypy mypy
check actionlint build/actionlint/bin/actionlint
check layers python scripts/layers.py build
check clang-tidy tidy
((${#failed[@]} == 0)) || die "Failed: ${failed[*]}"
