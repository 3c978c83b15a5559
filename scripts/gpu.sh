#!/usr/bin/env bash
# The GPU tests and the GPU benchmark, on a machine that has only Python 3.12 and torch.
# Usage: gpu.sh pack        puts a wheel, and those that the tests need, into dist/gpu
#        gpu.sh [OPTION...] runs from those, with no network; the options are bench/gpu.py's
python=${PYTHON:-$(command -v python3)} # before .venv comes onto the PATH
source "$(dirname "$0")/common.sh"
wheels=dist/gpu

if [[ ${1:-} == pack ]]; then
    rm -rf "$wheels"
    scripts/wheel.sh "$wheels"
    rm "$wheels"/*.tar.gz
    mapfile -t pins < <(grep -E '^(ml_dtypes|numpy|pytest|pytest-timeout|safetensors)==' \
        requirements/test.txt)
    python -m pip download --quiet --disable-pip-version-check --only-binary=:all: \
        --python-version 3.12 --dest "$wheels" "${pins[@]}"
    say "Copy this folder, with $wheels, to the machine, and run \`make gpu\` there."
    exit
fi

compgen -G "$wheels/waypost-*.whl" >/dev/null ||
    die "$wheels has no wheel. Run \`make gpu-wheels\` first, on a machine with a network."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore --no-index \
    --no-deps --no-compile --target "$work/packages" "$wheels"/*.whl
export PYTHONPATH=$work/packages WAYPOST_PACKAGES=$work/packages PYTHONUNBUFFERED=1
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

# Without a GPU the tests would all be skipped, and pass.
tests=(-m gpu)
if [[ " $* " == *" --device cpu "* ]]; then
    tests=(-k "device or gpu or pinned")
else
    "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
        die "torch sees no GPU. To try this command without one, give it --device cpu."
fi

status=0
mapfile -t files < <(grep -l 'mark\.gpu' tests/python/test_*.py)
for fast in 0 1; do
    say "Tests, with WAYPOST_FAST_GPU=$fast"
    WAYPOST_FAST_GPU=$fast timeout 120 "$python" -m pytest -q --tb=short -p pytest_timeout \
        -p no:cacheprovider -o pythonpath=tests/python "${tests[@]}" "${files[@]}" || status=1
done
say "Benchmark"
timeout 220 "$python" bench/gpu.py --folder "$work" "$@" || status=1
exit $status
