#!/usr/bin/env bash
# Puts llguidance, which enforces response formats and tool choices, beside the program.
#   tools/grammar.sh BIN_FOLDER
# Its makers publish it compiled only as a Python module, which exports the whole C interface and needs Python
# for none of it. libllguidance.so loads that module and stands in for the symbols of Python's that it names.
set -euo pipefail

version=1.9.1
bin=${1:?usage: $0 BIN_FOLDER}
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

"$(dirname "$0")/setup.sh" python
python3 -m venv "$stage/venv"
"$stage/venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
    --target "$stage" "llguidance==$version"

mkdir -p "$bin"
install -m 644 "$stage/llguidance/_lib.abi3.so" "$bin/libllguidance-core.so"
install -m 644 "$stage/llguidance-$version.dist-info/licenses/LICENSE" "$bin/libllguidance.LICENSE"
nm --dynamic --undefined-only "$bin/libllguidance-core.so" | awk '$2 ~ /^_?Py/ { print "char " $2 ";" }' |
    ${CXX:-g++} -shared -fPIC -x c++ - -o "$bin/libllguidance.so" \
        -L"$bin" -Wl,--no-as-needed,-rpath,"\$ORIGIN" -lllguidance-core
