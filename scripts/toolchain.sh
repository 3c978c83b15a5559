#!/usr/bin/env bash
# Makes what a portable build needs, once, and prints its folder: conda-forge's compiler for glibc
# 2.28, and static libraries. Most are built from the distribution's sources, with only the parts
# that Waypost uses.
# Delete the folder to get their latest security fixes. Usage: toolchain.sh x86_64|aarch64
source "$(dirname "$0")/common.sh"

case ${1:-} in
x86_64) platform=linux-64 ;;
aarch64) platform=linux-aarch64 ;;
*) die "Usage: $0 x86_64|aarch64" ;;
esac
machine=$1
top=${XDG_CACHE_HOME:-$HOME/.cache}/waypost/$machine
tools=$top/compiler/bin/$machine-conda-linux-gnu
prefix=$top/prefix
portable=$PWD/cmake/portable.cmake

# The machine's own list of repositories, read as sources, so that nothing outside $top changes.
fetch_sources() {
    local apt=(-qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$PWD"
        -o Dir::State::Lists="$PWD/apt" -o Dir::Cache="$PWD/apt" -o APT::Sandbox::User="$(id -un)")
    local name list
    list=/etc/apt/sources.list.d/$(source /etc/os-release && echo "$ID").sources
    [[ -f $list ]] || list=/etc/apt/sources.list
    mkdir -p apt/partial "$top/licenses"
    sed 's/^Types:.*/Types: deb-src/; s/^deb /deb-src /' "$list" >"own.${list##*.}"
    apt-get "${apt[@]}" update
    for name; do
        apt-get "${apt[@]}" source --download-only "$name"
        dpkg-source --no-check --extract "${name%/*}"_*.dsc "${name%/*}"
    done
}

# keep_licence NAME FILE
keep_licence() {
    local version
    version=$(sed -n 's/^Version: //p' "$1"_*.dsc | head -1)
    { printf '%s %s\n\n' "$1" "$version" && cat "$1/$2"; } >"$top/licenses/$1.txt"
}

# take_from_conda NAME FILE...
take_from_conda() {
    local package
    package=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$top/python/conda-meta/$1"-*)
    { printf '%s\n\n' "${package##*/}" && cat "$package"/info/licenses/*; } >"$top/licenses/$1.txt"
    (cd "$top/python" && cp --parents "${@:2}" "$prefix")
    sed -i "s|$top/python|$prefix|" "$prefix"/lib/pkgconfig/*.pc
}

# with_cmake FOLDER [OPTION...]
with_cmake() {
    cmake -S "$1" -B "$1-build" -G Ninja --toolchain "$portable" -DWAYPOST_TOOLCHAIN="$top" \
        -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib \
        -DBUILD_SHARED_LIBS=OFF -DCMAKE_POLICY_VERSION_MINIMUM=3.5 "${@:2}"
    cmake --build "$1-build" --target install
}

build_openssl() (
    cd openssl
    ./Configure "linux-$machine" CC="$tools-gcc" AR="$tools-ar" RANLIB="$tools-ranlib" $CFLAGS \
        --prefix=/usr --libdir=lib --openssldir=/etc/ssl no-shared no-module no-dso no-engine \
        no-autoload-config no-legacy no-tests no-comp no-cmp no-cms no-ts no-ct no-srp no-dtls \
        no-aria no-bf no-camellia no-cast no-idea no-md4 no-mdc2 no-rc2 no-rc4 no-rmd160 no-seed \
        no-sm2 no-sm3 no-sm4 no-whirlpool
    make -j"$(nproc)" install_dev DESTDIR="$PWD/installed"
    sed -i "s|^prefix=.*|prefix=$prefix|" installed/usr/lib/pkgconfig/*.pc
    mkdir -p "$prefix"
    cp -r installed/usr/. "$prefix"
)

# Debian's sources build the static library only beside the shared one, and describe neither.
build_snappy() {
    with_cmake snappy -DSNAPPY_BUILD_{TESTS,BENCHMARKS}=OFF -DBUILD_SHARED_LIBS=ON
    rm "$prefix"/lib/libsnappy.so*
    printf '%s\n' "Name: snappy" "Description: snappy" "Version: 1" "Cflags: -I$prefix/include" \
        "Libs: -L$prefix/lib -lsnappy -l:libstdc++.a" >"$prefix/lib/pkgconfig/snappy.pc"
}

build_all() {
    conda_create --prefix "$top/compiler" "gxx_impl_$platform=14" "sysroot_$platform=2.28"
    # Or every program would look for libraries in this machine's folder.
    sed -i 's/%{!static:-rpath [^}]*}//' "$top"/compiler/lib/gcc/*/*/specs
    conda_create --prefix "$top/python" --platform "$platform" python=3.11 zlib
    export CFLAGS="-fPIC -O2 -ffunction-sections -fdata-sections -fstack-protector-strong"
    export CXXFLAGS="$CFLAGS -static-libstdc++"
    # PCRE2 compiles only the user's own patterns, so the release's first version will do.
    fetch_sources openssl curl jansson xxhash snappy expat cmocka \
        "pcre2/$(source /etc/os-release && echo "$VERSION_CODENAME")"
    build_openssl
    with_cmake curl -DHTTP_ONLY=ON -DBUILD_CURL_EXE=OFF -DBUILD_TESTING=OFF -DENABLE_MANUAL=OFF \
        -DCURL_USE_OPENSSL=ON -DOPENSSL_ROOT_DIR="$prefix" -DCURL_CA_BUNDLE=none -DCURL_CA_PATH=none \
        -DCURL_{ZLIB,BROTLI,ZSTD}=OFF -DCURL_USE_{LIBSSH2,LIBPSL}=OFF -DUSE_{LIBIDN2,NGHTTP2}=OFF \
        -DCURL_DISABLE_{COOKIES,NTLM,ALTSVC,HSTS}=ON -DBUILD_{LIBCURL_DOCS,MISC_DOCS,EXAMPLES}=OFF
    sed -i -E 's/ -l(gcc_s|gcc|c)\b//g; s,[^ ]*/lib(ssl|crypto)\.a,-l\1,g' \
        "$prefix/lib/pkgconfig/libcurl.pc"
    with_cmake jansson -DJANSSON_{BUILD_DOCS,EXAMPLES}=OFF -DJANSSON_WITHOUT_TESTS=ON
    with_cmake xxhash/cmake_unofficial -DXXHASH_BUILD_XXHSUM=OFF
    build_snappy
    with_cmake pcre2 -DPCRE2_BUILD_{TESTS,PCRE2GREP}=OFF
    # Debian's patches expect the macro to have a value, as it has with autotools.
    sed -i 's/^#cmakedefine XML_DTD$/& 1/' expat/expat/expat_config.h.cmake
    with_cmake expat/expat -DEXPAT_BUILD_{TOOLS,EXAMPLES,TESTS,DOCS}=OFF -DEXPAT_SHARED_LIBS=OFF
    with_cmake cmocka -DWITH_EXAMPLES=OFF -DHAVE_CLOCK_REALTIME=ON
    keep_licence openssl LICENSE.txt
    keep_licence curl COPYING
    keep_licence jansson LICENSE
    keep_licence xxhash LICENSE
    keep_licence snappy COPYING
    keep_licence expat expat/COPYING
    cp "$top/compiler/share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION" "$top/licenses/gcc-runtime.txt"
    keep_licence pcre2 LICENCE
    take_from_conda zlib include/z{lib,conf}.h lib/libz.a lib/pkgconfig/zlib.pc
}

stamp=$(cat scripts/toolchain.sh "$portable" | cksum)
mkdir -p "${top%/*}"
exec 4>"$top.lock"
flock 4
if [[ $(cat "$top/stamp" 2>/dev/null) != "$stamp" ]]; then
    scripts/setup.sh wheel >&2
    say "Making a compiler and libraries for $machine in $top. That takes some minutes." >&2
    rm -rf "$top"
    mkdir -p "$top/sources"
    exec 3>&2
    trap '(($? == 0)) || tail -30 "$top/log" >&3' EXIT
    cd "$top/sources"
    build_all >"$top/log" 2>&1
    rm -r "$top/sources"
    echo "$stamp" >"$top/stamp"
fi
echo "$top"
