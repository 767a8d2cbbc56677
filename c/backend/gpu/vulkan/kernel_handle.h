// What stands for a kernel in the Vulkan build. tools/spirv.sh makes a Shader of each kernel's source.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#define SPILLWAY_NVIDIA 0

namespace spillway {

enum class ShaderFeature { none, integer_dot, cooperative_matrix };

struct Shader {
    const char* name;
    std::span<const uint32_t> plain, fast;  // SPIR-V; the second is for a device that has the feature
    ShaderFeature feature;
};

struct KernelHandle {
    const Shader* shader;
    std::array<int, 4> constants;

    auto operator<=>(const KernelHandle&) const = default;  // NOLINT(modernize-use-nullptr)
};

template <class Kernel>
KernelHandle handle_of() {
    return Kernel::kHandle;
}

// Specialises the kernel by replacing one of its constants. This may change only its speed, not its results.
inline KernelHandle narrowed(KernelHandle kernel, int index, int value) {
    kernel.constants[index] = value;
    return kernel;
}

}  // namespace spillway
