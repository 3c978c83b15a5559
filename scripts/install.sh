#!/usr/bin/env bash
# Installs what build/ holds. DESTDIR is obeyed. Usage: install.sh PREFIX
source "$(dirname "$0")/common.sh"

cmake --install build --prefix "${1/#\~/$HOME}"
# The loader finds a new library in a system folder only once its cache is rebuilt.
if ((EUID == 0)) && [[ -z ${DESTDIR:-} && $1 == /usr* ]]; then
    PATH=$PATH:/sbin ldconfig
fi
