#!/usr/bin/env bash
# Boots Debian's kernel under qemu with two NUMA nodes, and runs the tests of topology and page placement there.
# The kernel and busybox are unpacked under BUILD_FOLDER, not installed.
#   tools/test-numa.sh BUILD_FOLDER TESTS
set -euo pipefail

build=$(realpath -m "${1:?usage: $0 BUILD_FOLDER TESTS}") tests=$(realpath "$2")
cd "$(dirname "$0")/.."
tools/setup.sh numa

if [[ ! -d $build/packages ]]; then
    mkdir -p "$build/archives"
    kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" { print $2 }')
    (cd "$build/archives" && apt-get -qq -o APT::Sandbox::User=root download "$kernel" busybox-static)
    for package in "$build"/archives/*.deb; do dpkg-deb --extract "$package" "$build/archives/root"; done
    mv "$build/archives/root" "$build/packages"
fi
busybox=$(find "$build/packages" -type f -path '*/bin/busybox')

root=$build/root
rm -rf "$root" && mkdir -p "$root"/{proc,sys,tmp}
ldd "$tests" | grep -o '/[^ ]*' | xargs cp --parents -t "$root" tests/fixtures/qwen3_moe/config.json
cp "$tests" "$busybox" "$root"
cat >"$root/init" <<EOF
#!/busybox sh
/busybox mount -t proc proc /proc && /busybox mount -t sysfs sysfs /sys && /busybox mount -t tmpfs tmpfs /tmp
/$(basename "$tests") --no-skip --source-file='*/topology_test.cpp' && echo "passed on two nodes"
/busybox poweroff -f
EOF
chmod +x "$root/init"
(cd "$root" && find . | "$busybox" cpio -o -H newc) >"$build/initrd"

nodes=()
for node in 0 1; do
    nodes+=(-object "memory-backend-ram,id=ram$node,size=1G" -numa "node,memdev=ram$node,cpus=$((2 * node))-$((2 * node + 1))")
done
qemu-system-x86_64 -cpu Nehalem -smp 4,sockets=2,cores=2 -m 2G "${nodes[@]}" -nodefaults -display none -serial stdio -no-reboot \
    -kernel "$build"/packages/boot/vmlinuz-* -initrd "$build/initrd" -append "console=ttyS0 quiet panic=-1" </dev/null | tee "$build/log"
grep -q "passed on two nodes" "$build/log"
