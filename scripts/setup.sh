#!/usr/bin/env bash
# Installs what a kind of work needs and the machine lacks: system packages with apt, and Python
# packages into .venv. Usage: setup.sh build|test|slow|oldest|lint|fuzz|wheel|arm
source "$(dirname "$0")/common.sh"

apt_install() {
    local missing=() sudo=() package
    if ! command -v apt-get >/dev/null; then
        say "There is no apt here. Make sure that you have what Debian calls: $*"
        return
    fi
    for package; do
        if [[ $(dpkg-query -W -f='${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        command -v sudo >/dev/null ||
            die "Packages are missing, and so is sudo. As root, run: apt-get install ${missing[*]}"
        sudo=(sudo)
    fi
    say "Installing with ${sudo:+sudo }apt-get: ${missing[*]}"
    "${sudo[@]}" apt-get update -qq || say "Going on with the package lists that are there."
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

make_venv() {
    .venv/bin/python -m pip --version >/dev/null 2>&1 && return
    python3 - 2>/dev/null <<'PYTHON' || apt_install python3 python3-dev python3-venv
import ensurepip, os, sysconfig
os.stat(sysconfig.get_path("include") + "/Python.h")
PYTHON
    say "Creating .venv"
    python3 -m venv .venv
}

# pip_install NAME... installs requirements/NAME.txt. All the pins go to pip together, so that no
# package can replace another's pinned version, least of all torch with a CUDA build.
pip_install() {
    local name pins=() missing
    make_venv
    python -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        die "Waypost's Python package needs Python 3.11 or later, and .venv has $(python -V)."
    for name; do
        mapfile -t -O "${#pins[@]}" pins < <(grep '^[a-z]' "requirements/$name.txt")
    done
    missing=$(python scripts/missing_pins.py "${pins[@]}")
    if [[ $missing ]]; then
        say "Installing with pip into .venv: $missing"
        python -m pip install --quiet --disable-pip-version-check "${pins[@]}"
    fi
}

# old_environment NAME COMMAND... makes build/NAME with the command, which is given that folder, and
# installs requirements/NAME.txt into it.
old_environment() {
    local folder=$PWD/build/$1 pins=requirements/$1.txt
    cmp -s "$pins" "$folder/pins.txt" && return
    say "Creating build/$1"
    rm -rf "$folder"
    "${@:2}" "$folder"
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile -r "$pins"
    cp "$pins" "$folder/pins.txt"
}

conda_with_old_torch() {
    conda_create --prefix "$1" \
        python=3.11 pip "$(grep '^numpy==' requirements/oldest-torch.txt)" \
        "py$(grep '^torch==' requirements/oldest-torch.txt)=cpu_generic*"
}

need_cmake() {
    local found
    found=$(cmake --version 2>/dev/null | awk 'NR == 1 { print $3 }') || found=0
    if ! printf '%s\n' "$1" "$found" | sort --check=quiet --version-sort; then
        make_venv
        say "Installing CMake with pip into .venv, as the system has none of version $1 or later"
        python -m pip install --quiet --disable-pip-version-check 'cmake>=3.26'
    fi
}

case ${1:-} in
build)
    apt_install gcc libc6-dev cmake ninja-build pkg-config libxxhash-dev libjansson-dev zlib1g-dev \
        libsnappy-dev libpcre2-dev libcurl4-openssl-dev libssl-dev libexpat1-dev libcmocka-dev
    need_cmake 3.25
    ;;
test)
    apt_install g++ git groff-base man-db util-linux zsh
    pip_install test
    need_cmake 3.26 # the first that builds for Python's stable ABI
    ;;
slow)
    apt_install openmpi-bin libopenmpi-dev openssl iproute2
    pip_install test slow wheel
    ;;
oldest)
    old_environment oldest-torch conda_with_old_torch
    old_environment oldest-jax python -m venv
    ;;
lint)
    apt_install clang-format clang-tidy libopenmpi-dev
    if [[ ! -x build/actionlint/bin/actionlint ]]; then
        say "Installing with micromamba into build/actionlint: actionlint"
        conda_create --prefix "$PWD/build/actionlint" actionlint
    fi
    ;;
arm)
    apt_install qemu-user
    ;;
fuzz)
    apt_install clang libclang-rt-dev
    pip_install test slow # the real frameworks write the seeds
    ;;
wheel)
    apt_install dpkg-dev make ninja-build perl pkg-config
    pip_install wheel
    need_cmake 3.26
    ;;
*)
    die "Usage: $0 build|test|slow|oldest|lint|fuzz|wheel|arm"
    ;;
esac
