#!/usr/bin/env bash
# Installs the system packages that are missing and checks their versions. It says nothing if all is well.
#   tools/setup.sh [build]      what the program and its tests need, and Vulkan for an AMD or Intel GPU
#   tools/setup.sh python       also Python with pip
#   tools/setup.sh arm          also a compiler for aarch64, and an emulator of other CPUs
#   tools/setup.sh numa         also an emulator of a whole machine
#   tools/setup.sh mpi          also Open MPI, for several machines
#   tools/setup.sh ci           all of these but numa, and also the linters, Chromium and Vulkan in software
#   tools/setup.sh libraries    only prints the packages of the libraries
set -euo pipefail

# Each line: the Debian package, then a test that anything equivalent passes too.
build_needs=(
    "g++                   program ${CXX:-g++}"
    "make                  program make"
    "pkg-config            program pkg-config"
    "ca-certificates       certificates"
    "libmimalloc-dev       header mimalloc.h"
    "libsimdjson-dev       header simdjson.h"
    "nlohmann-json3-dev    header nlohmann/json.hpp"
    "libonig-dev           header oniguruma.h"
    "libutf8proc-dev       header utf8proc.h"
    "libcurl4-openssl-dev  header curl/curl.h"
    "libssl-dev            header openssl/evp.h"
    "libcli11-dev          header CLI/CLI.hpp"
    "libedit-dev           header histedit.h"
    "libhwloc-dev          header hwloc.h"
    "libmd4c-dev           header md4c.h"
    "doctest-dev           header doctest/doctest.h"
    "libmicrohttpd-dev     header microhttpd.h"
    "patchelf              program patchelf"
)
# Each line: the name that pkg-config knows, the oldest version that works, and for a library without a .pc
# file, a header and what it must satisfy.
floors=(
    "libcurl       7.87.0 curl/curlver.h      LIBCURL_VERSION_NUM >= 0x075700"
    "libcrypto     3.0.0  openssl/opensslv.h  OPENSSL_VERSION_MAJOR >= 3"
    "libmicrohttpd 0.9.71 microhttpd.h        MHD_VERSION >= 0x00097100"
    "hwloc         2.5.0  hwloc.h             HWLOC_API_VERSION >= 0x00020500"
    "nlohmann_json 3.9.0  nlohmann/json.hpp   NLOHMANN_JSON_VERSION_MAJOR * 100 + NLOHMANN_JSON_VERSION_MINOR >= 309"
    "CLI11         2.0.0  CLI/Version.hpp     CLI11_VERSION_MAJOR >= 2"
)
vulkan_needs=(
    "glslang-tools         program glslangValidator"
    "libvulkan-dev         header vulkan/vulkan.h"
    "mesa-vulkan-drivers   vulkan_manifest icd.d/$(if [[ ${1:-} == ci ]]; then echo lvp_icd; fi)*.json"
)
python_needs=(
    "python3               program python3"
    "python3-venv          python_module ensurepip"
)
arm_needs=(
    "g++-aarch64-linux-gnu program aarch64-linux-gnu-g++"
    "qemu-user             program qemu-aarch64"
)
mpi_needs=(
    "openmpi-bin           program mpirun"
    "libopenmpi-dev        mpi_header mpi.h"
)
ci_needs=(
    "iproute2              program ip"
    "clang-format          program clang-format"
    "clang-tidy            program clang-tidy"
    "shellcheck            program shellcheck"
    "node-typescript       program tsc"
    "chromium              program chromium"
    "vulkan-validationlayers vulkan_manifest explicit_layer.d/VkLayer_khronos_validation.json"
)

die() {
    echo "$*" >&2
    exit 1
}

program() { command -v "$1" >/dev/null; }

python_module() { python3 -c "import $1" 2>/dev/null; }

mpi_header() { "${MPICXX:-mpicxx}" -E -include "$1" -x c++ /dev/null >/dev/null 2>&1; }

vulkan_manifest() { compgen -G "/usr/share/vulkan/$1" >/dev/null; }

# AMD's and Intel's GPUs, by their PCI vendor numbers.
has_vulkan_gpu() { grep -qsxE '0x1002|0x8086' /sys/class/drm/renderD*/device/vendor; }

certificates() {
    [[ -s ${SSL_CERT_FILE:-} || -s /etc/ssl/certs/ca-certificates.crt || -s /etc/pki/tls/certs/ca-bundle.crt ||
        -s /etc/ssl/ca-bundle.pem || -s /etc/ssl/cert.pem ]]
}

# holds CONDITION [HEADER]: asks the preprocessor.
holds() {
    # shellcheck disable=SC2086 # these variables hold several words
    printf '%s\n#if !(%s)\n#error\n#endif\n' "${2:+#include <$2>}" "$1" |
        ${CXX:-g++} ${CPPFLAGS:-} ${CXXFLAGS:-} -std=c++20 -E -x c++ - >/dev/null 2>&1
}

# The compiler is asked only about a header that is not in the usual place, which keeps this instant.
header() { [[ -f /usr/include/$1 ]] || holds "__has_include(<$1>)"; }

check_versions() {
    local floor name oldest file condition found old=()
    holds "__clang_major__ >= 14 || __GNUC__ >= 12" ||
        die "${CXX:-g++} is too old. Install g++ 12 or clang 14, or newer, and name it: make CXX=g++-12"
    for floor in "${floors[@]}"; do
        read -r name oldest file condition <<<"$floor"
        if found=$(pkg-config --modversion "$name" 2>/dev/null); then
            printf '%s\n' "$oldest" "$found" | sort -C -V && continue
        else
            holds "$condition" "$file" && continue
        fi
        old+=("$name $oldest or newer is needed, and this system has ${found:-an older one}")
    done
    ((${#old[@]})) || return 0
    printf '    %s\n' "${old[@]}" >&2
    die "Install newer ones from your distribution's backports or from source, and add the folder of their .pc files
to PKG_CONFIG_PATH. Debian 12 and Ubuntu 24.04 have all that is needed."
}

# Fills `missing` with packages and `sought` with what each is wanted for.
find_missing() {
    local need package test subject
    missing=() sought=()
    for need in "${needs[@]}"; do
        read -r package test subject _ <<<"$need"
        "$test" "$subject" && continue
        missing+=("$package")
        sought+=("${subject:-CA certificates} (on Debian: $package)")
    done
}

install_missing() {
    local install=(apt-get install -y --no-install-recommends "${missing[@]}") as_root=() answer
    if ((EUID == 0)); then
        echo "Installing ${missing[*]}" >&2
    else
        program sudo || die "Some packages are missing. As root, run: apt-get update && ${install[*]}"
        printf 'Some packages are missing. This installs them:\n    sudo apt-get update && sudo %s\n' \
            "${install[*]}" >&2
        [[ -t 0 ]] || die "There is no terminal to ask on; run that command, then try again."
        read -r -p "Run it now? [Y/n] " answer || answer=n
        [[ ${answer,,} =~ ^(y|yes|)$ ]] || die "Nothing was installed."
        as_root=(sudo)
    fi
    # One broken source among the user's own must not block packages that come from the others.
    "${as_root[@]}" apt-get update -qq >&2 || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive "${install[@]}" -qq -o DPkg::Lock::Timeout=300 >&2
}

case "$#:${1:-build}" in
[01]:build)
    needs=("${build_needs[@]}")
    if [[ ${VK:-} != 0 ]] && program apt-get && has_vulkan_gpu; then needs+=("${vulkan_needs[@]}"); fi
    ;;
1:python) needs=("${build_needs[@]}" "${python_needs[@]}") ;;
1:arm) needs=("${build_needs[@]}" "${arm_needs[@]}") ;;
1:numa) needs=("${build_needs[@]}" "qemu-system-x86 program qemu-system-x86_64") ;;
1:mpi) needs=("${build_needs[@]}" "${mpi_needs[@]}") ;;
1:ci)
    needs=("${build_needs[@]}" "${python_needs[@]}" "${arm_needs[@]}" "${vulkan_needs[@]}" "${mpi_needs[@]}" "${ci_needs[@]}")
    ;;
1:libraries)
    printf '%s\n' "${build_needs[@]}" | awk '$2 == "header" { print $1 }'
    exit
    ;;
*)
    echo "usage: $0 [build|python|arm|numa|mpi|ci|libraries]" >&2
    exit 2
    ;;
esac

find_missing
if ((${#missing[@]})) && program apt-get; then
    install_missing
    find_missing
fi
if ((${#missing[@]})); then
    printf '    %s\n' "${sought[@]}" >&2
    die "These are missing. Install them with this system's package manager, then try again."
fi
check_versions
