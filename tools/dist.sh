#!/usr/bin/env bash
# Packs an installed tree and the libraries that it needs into an archive that runs wherever it is unpacked,
# on any Linux whose glibc and libstdc++ are no older than this one's.
#   tools/dist.sh BIN_FOLDER ARCHIVE.tar.gz
set -euo pipefail
shopt -s nullglob

# Left to the host: glibc, which must match its loader; the C++ runtime, since a newer GPU driver
# needs the host's own; the GPU drivers and their loaders; and MPI, which must match its launcher.
host_libraries='^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util|anl|nss_.*|stdc\+\+|gcc_s'
host_libraries+='|cuda|nvidia-.*|amdhip64|hsa-runtime64|vulkan|mpi.*))\.so'

die() {
    echo "$*" >&2
    exit 1
}

# Debian records some libraries under /lib and others under /usr/lib, which are one folder.
copy_licence() {
    local library name package
    library=$(realpath "$1")
    package=$(dpkg-query -S "$library" 2>/dev/null || dpkg-query -S "${library#/usr}" 2>/dev/null || true)
    name=${package%%:*}
    if [[ -f /usr/share/doc/$name/copyright ]]; then
        cp "/usr/share/doc/$name/copyright" "$licences/$name"
    else
        echo "warning: no licence file was found for $library" >&2
    fi
}

# Follows direct needs only, so that what a host library needs is left to the host as well.
copy_libraries() {
    local found name path
    found=$(ldd "$1")
    for name in $(patchelf --print-needed "$1"); do
        [[ $name =~ $host_libraries || -e $home/$name ]] && continue
        path=$(sed -n "s|^\s*$name => \(.*\) (0x.*|\1|p" <<<"$found")
        [[ -f $path ]] || die "$1 needs $name, which is not installed"
        install -m 644 "$path" "$home/$name"
        patchelf --set-rpath "\$ORIGIN" "$home/$name"
        copy_licence "$path"
        copy_libraries "$path"
    done
}

if (($# != 2)); then
    echo "usage: $0 BIN_FOLDER ARCHIVE.tar.gz" >&2
    exit 2
fi
bin=$1 archive=$2
command -v patchelf >/dev/null || die "patchelf is missing; run tools/setup.sh"

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
top=$stage/$(basename "${archive%.tgz}" .tar.gz)
home=$top/lib/spillway licences=$top/share/doc/spillway/licences
"$(dirname "$0")/install.sh" "$bin" "$top"
mkdir "$licences"

for program in "$home"/{spillway,*.so}; do
    copy_libraries "$program"
    patchelf --set-rpath "\$ORIGIN" "$program"
done
# These libraries are compiled in, and the packages' files refer to the common texts.
copy_licence /usr/include/nlohmann/json.hpp
copy_licence /usr/include/CLI/CLI.hpp
cp "$(dirname "$0")/../c/format/codebooks.licence" "$licences/ggml"
[[ ! -d /usr/share/common-licenses ]] || cp -RL /usr/share/common-licenses "$licences/"

mkdir -p "$(dirname "$archive")"
tar -C "$stage" --sort=name --owner=0 --group=0 -czf "$stage/.archive" "${top##*/}"
mv "$stage/.archive" "$archive"
echo "$archive"
