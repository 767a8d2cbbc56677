// The shaders. The driver compiles each variant when it is first used.
#pragma once

#include "backend/vulkan/context.h"
#include "interface.h"

namespace spillway {

// `one` and `few` are multiply_few for tiles of one token and of kFewTokens; they give the same bits.
enum class Kernel { one, few, many, prepare, sum, copy, read };
constexpr int kKernels = 7;

struct Variant {
    Kernel kernel;
    Format format = {};  // this and the rest only for a matmul
    bool integers = false;
    uint load = kLoadVectors;
};

struct Kernels {
    const Context* context;
    Owned<VkPipelineLayout, vkDestroyPipelineLayout> layout;
    Owned<VkPipeline, vkDestroyPipeline> pipelines[kKernels][kFormats][2][kLoadBytes + 1];
};

Status kernels_open(const Context& context, Kernels* kernels);

// How the inputs of `w` are prepared: kAsFloats, kAsBytes or kAsSplitBytes.
uint input_form(const Context& context, const Weight& w, bool exact);

Variant matmul_variant(const Context& context, Kernel kernel, const Weight& w, std::span<const Tile> tiles,
                       bool exact);

constexpr int64_t kMaxGroups = 65535;  // along one axis

Status dispatch(Kernels& kernels, VkCommandBuffer commands, Variant variant, Bytes arguments,
                int64_t groups_x, int64_t groups_y = 1);

// What shaders have written becomes visible to those that follow, or to the host.
void barrier(VkCommandBuffer commands);
void barrier_for_host(VkCommandBuffer commands);

}  // namespace spillway
