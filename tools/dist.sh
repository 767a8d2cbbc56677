#!/usr/bin/env bash
# Packs the programs and the libraries they need into an archive that runs wherever it is unpacked,
# on any Linux whose glibc and libstdc++ are no older than this one's.
#   tools/dist.sh BUILD_FOLDER ARCHIVE.tar.gz
set -euo pipefail
shopt -s nullglob

# Left to the host: glibc, which must match its loader; the C++ runtime, since a newer GPU driver
# needs the host's own; and the GPU drivers and their loaders.
host_libraries='^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util|anl|nss_.*|stdc\+\+|gcc_s'
host_libraries+='|cuda|nvidia-.*|amdhip64|hsa-runtime64|vulkan))\.so'

die() {
    echo "$*" >&2
    exit 1
}

is_elf() { [[ ! -L $1 && -f $1 ]] && cmp -s -n 4 "$1" <(printf '\177ELF'); }

# Debian records some libraries under /lib and others under /usr/lib, which are one folder.
copy_licence() {
    local library name package
    library=$(realpath "$1")
    package=$(dpkg-query -S "$library" 2>/dev/null || dpkg-query -S "${library#/usr}" 2>/dev/null || true)
    name=${package%%:*}
    if [[ -f /usr/share/doc/$name/copyright ]]; then
        cp "/usr/share/doc/$name/copyright" "$top/licences/$name"
    else
        echo "warning: no licence file was found for $library" >&2
    fi
}

# Follows direct needs only, so that what a host library needs is left to the host as well.
copy_libraries() {
    local found name path
    found=$(ldd "$1")
    for name in $(patchelf --print-needed "$1"); do
        [[ $name =~ $host_libraries || -e $top/lib/$name ]] && continue
        path=$(sed -n "s|^\s*$name => \(.*\) (0x.*|\1|p" <<<"$found")
        [[ -f $path ]] || die "$1 needs $name, which is not installed"
        install -m 644 "$path" "$top/lib/$name"
        patchelf --set-rpath "\$ORIGIN" "$top/lib/$name"
        copy_licence "$path"
        copy_libraries "$path"
    done
}

if (($# != 2)); then
    echo "usage: $0 BUILD_FOLDER ARCHIVE.tar.gz" >&2
    exit 2
fi
build=$1 archive=$2
source_folder=$(dirname "$(realpath "$0")")/..
[[ -x $build/bin/spillway ]] || die "$build/bin/spillway is missing; run make first"
command -v patchelf >/dev/null || die "patchelf is missing; run tools/setup.sh"

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
top=$stage/$(basename "${archive%.tgz}" .tar.gz)
mkdir -p "$top"/{bin,lib,licences}
cp -RP "$build"/bin/* "$top/bin/"
rm -f "$top/bin/spillway-tests"
cp -R "$source_folder"/{README.md,docs} "$source_folder"/LICEN[CS]E* "$top/"

for program in "$build"/bin/*; do
    is_elf "$top/bin/${program##*/}" || continue
    copy_libraries "$program"
    patchelf --set-rpath "\$ORIGIN/../lib" "$top/bin/${program##*/}"
done
# These libraries are compiled in, and the packages' files refer to the common texts.
copy_licence /usr/include/nlohmann/json.hpp
copy_licence /usr/include/CLI/CLI.hpp
[[ ! -d /usr/share/common-licenses ]] || cp -RL /usr/share/common-licenses "$top/licences/"

mkdir -p "$(dirname "$archive")"
tar -C "$stage" --sort=name --owner=0 --group=0 -czf "$stage/.archive" "${top##*/}"
mv "$stage/.archive" "$archive"
echo "$archive"
