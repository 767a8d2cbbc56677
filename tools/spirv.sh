#!/usr/bin/env bash
# spirv.sh GLSLANG KERNEL.comp OUTPUT: compiles a kernel for Vulkan. The output is the C++ header that stands in
# for the kernel's source there: the same template, holding SPIR-V.
set -euo pipefail
glslang=$1 source=$2 output=$3
name=$(basename "$source" .comp)

# words [DEFINITION]: the SPIR-V as a list of numbers.
words() {
    printf '#version 460\n#extension GL_GOOGLE_include_directive : require\n#include "%s"\n' "${source#c/}" |
        "$glslang" --quiet --stdin -S comp --target-env vulkan1.2 -Ic "$@" -x -o "$output.words" >"$output.log" ||
        { cat "$output.log" >&2 && exit 1; }
    cat "$output.words"
}

has_cooperative_matrices() {
    printf '#version 460\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n' |
        "$glslang" --stdin -S comp --target-env vulkan1.2 -o /dev/null >/dev/null
}

# A kernel that can use an optional feature has a second module, if the compiler knows that feature.
feature=none
if grep -q dot_int8 "$source"; then feature=integer_dot; fi
if grep -qE 'kernels/(fragments|gemm_tile).h' "$source"; then
    if has_cooperative_matrices; then
        feature=cooperative_matrix
    else
        echo "$name will not use Vulkan's matrix cores: $glslang is too old; see docs/building.md"
    fi
fi

plain=$(words)
fast=0
if [[ $feature != none ]]; then fast=$(words "-D${feature^^}"); fi
cat >"$output" <<END
namespace spillway::kernels {
inline constexpr uint32_t ${name}_plain[] = {$plain};
inline constexpr uint32_t ${name}_fast[] = {$fast};
inline constexpr Shader ${name}_shader = {"$name", ${name}_plain, ${name}_fast, ShaderFeature::$feature};
template <int... kConstants>
struct $name {
    static constexpr KernelHandle kHandle = {&${name}_shader, {kConstants...}};
};
}
END
