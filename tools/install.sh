#!/usr/bin/env bash
# Installs what was built. The program finds its backends beside itself, so they all go to lib/spillway and bin
# gets relative links; the tree can be moved as a whole.
#   tools/install.sh BIN_FOLDER PREFIX
#   tools/install.sh --remove PREFIX
set -euo pipefail
shopt -s nullglob
umask 022

if (($# != 2)); then
    echo "usage: $0 BIN_FOLDER|--remove PREFIX" >&2
    exit 2
fi
bin=$1 prefix=${2/#\~\//$HOME/} # not every shell expands the ~ in PREFIX=~/.local
source_folder=$(dirname "$(realpath "$0")")/..
home=$prefix/lib/spillway manual=$prefix/share/doc/spillway
programs=(spillway kimi_k3 glm5 deepseek_v4 qwen4 hy4)
target=../lib/spillway/spillway
declare -A generated=(
    [man]=share/man/man1/spillway.1
    [bash]=share/bash-completion/completions/spillway
    [zsh]=share/zsh/site-functions/_spillway
    [fish]=share/fish/vendor_completions.d/spillway.fish
)

is_our_link() { [[ $(readlink "$prefix/bin/$1") == "$target" ]]; }

remove() {
    for name in "${programs[@]}"; do
        if is_our_link "$name"; then rm "$prefix/bin/$name"; fi
    done
    rm -f "${generated[@]/#/"$prefix/"}"
    rm -f "$home"/{spillway,libspillway-*.so,libllguidance*} "$manual"/{*.md,LICEN[CS]E*,docs/*.*}
    for folder in "$home" "$manual/docs" "$manual"; do
        if [[ -d $folder ]]; then rmdir --ignore-fail-on-non-empty "$folder"; fi
    done
}

if [[ $bin == --remove ]]; then
    remove
    exit
fi

"$bin/spillway" --version
remove # or a backend of an older version could stay
install -D -t "$home" "$bin/spillway"
for library in "$bin"/lib{spillway-,llguidance}*; do install -m 644 "$library" "$home"; done
mkdir -p "$prefix/bin"
for name in "${programs[@]}"; do
    if [[ $name != spillway && -e $prefix/bin/$name ]]; then
        echo "$prefix/bin/$name is another program, and stays; use spillway instead" >&2
    else
        ln -sfT "$target" "$prefix/bin/$name"
    fi
done
for kind in "${!generated[@]}"; do
    "$bin/spillway" --generate "$kind" | install -D -m 644 /dev/stdin "$prefix/${generated[$kind]}"
done
install -D -m 644 -t "$manual" "$source_folder"/{*.md,LICEN[CS]E*}
install -D -m 644 -t "$manual/docs" "$source_folder"/docs/*.*
