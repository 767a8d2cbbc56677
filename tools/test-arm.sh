#!/usr/bin/env bash
# Cross-compiles for aarch64 on Debian and runs the kernel and model tests under qemu-user: on a core with i8mm,
# one with dot products, and one with neither. The arm64 libraries are unpacked under BUILD_FOLDER, not installed.
#   tools/test-arm.sh BUILD_FOLDER
set -euo pipefail

build=${1:?usage: $0 BUILD_FOLDER}
sysroot=$(realpath -m "$build/sysroot")
cd "$(dirname "$0")/.."
tools/setup.sh arm

# apt works out what the libraries need, as if for an arm64 machine that has nothing yet.
unpack_libraries() {
    local state=$sysroot.apt libraries package
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
        -o "Dir::State=$state" -o "Dir::Cache=$state" -o Dir::State::status=/dev/null -o Debug::NoLocking=true)
    mkdir -p "$state"/{lists,archives}/partial "$state/root"
    mapfile -t libraries < <(tools/setup.sh libraries)
    "${apt[@]}" update || true # as in setup.sh
    "${apt[@]}" install -y --download-only --no-install-recommends "${libraries[@]}"
    for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$state/root"; done
    mv "$state/root" "$sysroot"
    rm -r "$state"
}
[[ -d $sysroot ]] || unpack_libraries

export PKG_CONFIG_SYSROOT_DIR=$sysroot
export PKG_CONFIG_LIBDIR=$sysroot/usr/lib/aarch64-linux-gnu/pkgconfig:$sysroot/usr/share/pkgconfig
make BUILD="$build" CXX="aarch64-linux-gnu-g++ --sysroot=$sysroot" CUDA=0 HIP=0 VK=0 MPI=0 all "$build/bin/spillway-tests"

# on CORE KERNELS TEST_FILTER
on() {
    local emulator=(qemu-aarch64 -L "$sysroot" -cpu "$1")
    "${emulator[@]}" "$build/bin/spillway" --version | grep -x "cpu kernels: $2"
    "${emulator[@]}" "$build/bin/spillway-tests" --test-suite-exclude=wide,faults "$3"
}
on max neon-i8mm --source-file='*/gemm_test.cpp'
on neoverse-n1 neon-dotprod --source-file='*tests/backend/*,*tests/models/*,*/sampler_test.cpp'
on cortex-a72 portable --test-case='every family matches*'
