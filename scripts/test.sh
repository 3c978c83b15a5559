#!/usr/bin/env bash
# Runs one half of the tests on what `make develop` built. Usage: test.sh quick|slow
source "$(dirname "$0")/common.sh"

python_tests() {
    python -m compileall -q python/waypost # once, for the many processes that the tests start
    python -m pytest -q -p no_skips ${CI:+--numprocesses=2 --dist=loadfile --durations=15} "$@"
}

case ${1:-} in
quick)
    c_tests build --label-exclude slow
    python_tests -m 'not slow' --ignore=tests/python/slow
    ;;
slow)
    scripts/setup.sh slow
    scripts/setup.sh oldest
    c_tests build --label-regex slow
    python_tests -m slow
    ;;
*)
    die "Usage: $0 quick|slow"
    ;;
esac
