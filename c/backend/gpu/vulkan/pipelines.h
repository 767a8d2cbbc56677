// The driver compiles a kernel for each set of constants and size of block, when that is first used.
#pragma once

#include <map>

#include "backend/gpu/launch/launch.h"
#include "backend/gpu/vulkan/context.h"

namespace spillway {

struct Dispatch {  // the push constants, as language.glsl has them
    const uint8_t* arguments;
    int first_block_x, blocks_x;
    uint32_t zero = 0;
};

struct Pipelines {
    Owned<VkPipelineLayout, vkDestroyPipelineLayout> layout;
    std::map<std::pair<KernelHandle, int>, Owned<VkPipeline, vkDestroyPipeline>> compiled;
};

Status pipelines_open(const Context& context, Pipelines* pipelines);
Status find_pipeline(const Context& context, Pipelines& pipelines, const Launch& launch,
                     VkPipeline* pipeline);

}  // namespace spillway
