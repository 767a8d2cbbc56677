// Buffers, each with an allocation of its own.
#pragma once

#include "backend/gpu/vulkan/context.h"

namespace spillway {

struct Buffer {
    Owned<VkDeviceMemory, vkFreeMemory> memory;
    Owned<VkBuffer, vkDestroyBuffer> handle;
    int64_t bytes = 0;
    uint8_t* address = nullptr;  // the device's
    uint8_t* mapped = nullptr;   // the host's, if it has one
};

enum class Heap {
    device,
    host,
    window,  // the part of the device's memory that the host can write
};

inline bool shares_ram(const Context& c) {
    return c.properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

Status allocate_buffer(const Context& context, Heap heap, int64_t bytes, Buffer* buffer);
// Whole pages of the caller's memory.
Status import_buffer(const Context& context, Bytes memory, Buffer* buffer);

// Without a driver that says what is free, all of it counts as free.
void ask_heaps(const Context& context, int64_t* free_bytes, int64_t* total_bytes);

}  // namespace spillway
