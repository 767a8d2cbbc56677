// The driver compiles a kernel for each set of constants and size of block, when that is first expected.
#pragma once

#include <future>
#include <map>

#include "backend/gpu/launch/launch.h"
#include "backend/gpu/vulkan/context.h"

namespace spillway {

struct Dispatch {  // the push constants, as language.glsl has them
    const uint8_t* arguments;
    int first_block_x, blocks_x;
    uint32_t zero = 0;
};

struct Pipeline {
    Owned<VkPipeline, vkDestroyPipeline> handle;
    Status status;
    std::future<Status> compiling;  // by a thread of its own
};

struct Pipelines {
    Owned<VkPipelineLayout, vkDestroyPipelineLayout> layout;
    std::map<std::pair<KernelHandle, int>, Pipeline> all;
};

Status pipelines_open(const Context& context, Pipelines* pipelines);
Pipeline& start_compiling(const Context& context, Pipelines& pipelines, const Launch& launch);
Status find_pipeline(const Context& context, Pipelines& pipelines, const Launch& launch,
                     VkPipeline* pipeline);

}  // namespace spillway
