# Sourced by the other scripts, which then run at the top of the repository.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PWD/.venv/bin:$PATH"

say() {
    printf '==> %s\n' "$*"
}

die() {
    printf '%s\n' "$*" >&2
    exit 1
}

# configure FOLDER [OPTION...]. Warnings stop CI, but not a user with a newer compiler.
configure() {
    local folder=$1
    shift
    cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DWAYPOST_TESTS=ON \
        ${CI:+-DWAYPOST_WERROR=ON} "$@" >/dev/null
}

# c_tests FOLDER [OPTION...]
c_tests() {
    local folder=$1
    shift
    ctest --test-dir "$folder" --parallel "$(nproc)" --output-on-failure --no-tests=error "$@"
}

conda_create() {
    command -v micromamba >/dev/null || die "This needs micromamba on the PATH, for conda-forge's packages."
    micromamba create --yes --quiet --override-channels -c conda-forge "$@"
}
