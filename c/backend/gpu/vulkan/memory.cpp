#include "backend/gpu/vulkan/memory.h"

#include <bit>

#include "base/file.h"

namespace spillway {

// Types are listed best first. Every driver has one of each kind, but host memory need not be cached.
static uint32_t memory_type(const Context& c, Heap heap, uint32_t allowed_types) {
    constexpr VkMemoryPropertyFlags kHost =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    const auto find = [&](VkMemoryPropertyFlags flags, uint32_t otherwise) {
        for (uint32_t i = 0; i < c.memory.memoryTypeCount; i++)
            if ((allowed_types >> i & 1) && (c.memory.memoryTypes[i].propertyFlags & flags) == flags)
                return i;
        return otherwise;
    };
    if (heap == Heap::device) return find(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0);
    const VkMemoryPropertyFlags best =
        heap == Heap::window ? VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT : VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    return find(kHost | best, find(kHost, find(0, 0)));
}

constexpr auto kHostHandle = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

static uint32_t importable_types(const Context& c, const void* memory) {
    const auto ask = reinterpret_cast<PFN_vkGetMemoryHostPointerPropertiesEXT>(
        vkGetDeviceProcAddr(c.device, "vkGetMemoryHostPointerPropertiesEXT"));
    VkMemoryHostPointerPropertiesEXT properties = {VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
    return ask(c.device, kHostHandle, memory, &properties) == VK_SUCCESS ? properties.memoryTypeBits : 0;
}

// On new memory, or else on `imported`.
static Status buffer_open(const Context& c, Heap heap, int64_t bytes, void* imported, Buffer* buffer) {
    const std::string doing =
        "taking " + human_bytes(bytes) + (heap == Heap::device ? " of VRAM" : " of RAM");
    const VkExternalMemoryBufferCreateInfo external = {VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO,
                                                       nullptr, kHostHandle};
    const VkBufferCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .pNext = imported ? &external : nullptr,
        .size = VkDeviceSize(bytes),
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT,
        .sharingMode =
            c.families[0] == c.families[1] ? VK_SHARING_MODE_EXCLUSIVE : VK_SHARING_MODE_CONCURRENT,
        .queueFamilyIndexCount = 2,
        .pQueueFamilyIndices = c.families};
    TRY(create(c, vkCreateBuffer, info, doing.c_str(), &buffer->handle));
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(c.device, buffer->handle.get(), &needs);
    if (imported) needs.memoryTypeBits &= importable_types(c, imported);
    if (imported && (needs.memoryTypeBits == 0 || int64_t(needs.size) > bytes))
        return fail("the driver cannot address this memory");
    const VkImportMemoryHostPointerInfoEXT import = {VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
                                                     nullptr, kHostHandle, imported};
    const VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                             imported ? &import : nullptr,
                                             VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo memory = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                   memory_type(c, heap, needs.memoryTypeBits)};
    Status status = create(c, vkAllocateMemory, memory, doing.c_str(), &buffer->memory);
    // The window is small, and an integrated GPU reads the host's heap as well as its own.
    if (!status.ok() && (heap == Heap::window || (heap == Heap::device && shares_ram(c)))) {
        memory.memoryTypeIndex = memory_type(c, Heap::host, needs.memoryTypeBits);
        status = create(c, vkAllocateMemory, memory, doing.c_str(), &buffer->memory);
    }
    TRY(status);
    TRY(checked(vkBindBufferMemory(c.device, buffer->handle.get(), buffer->memory.get(), 0), doing.c_str()));
    const VkBufferDeviceAddressInfo address = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr,
                                               buffer->handle.get()};
    buffer->address = std::bit_cast<uint8_t*>(vkGetBufferDeviceAddress(c.device, &address));
    buffer->mapped = static_cast<uint8_t*>(imported);
    buffer->bytes = bytes;
    return {};
}

Status allocate_buffer(const Context& c, Heap heap, int64_t bytes, Buffer* buffer) {
    TRY(buffer_open(c, heap, bytes, nullptr, buffer));
    if (heap == Heap::device) return {};
    void* mapped = nullptr;
    TRY(checked(vkMapMemory(c.device, buffer->memory.get(), 0, VK_WHOLE_SIZE, 0, &mapped), "mapping memory"));
    buffer->mapped = static_cast<uint8_t*>(mapped);
    return {};
}

Status import_buffer(const Context& c, Bytes memory, Buffer* buffer) {
    VkPhysicalDeviceExternalMemoryHostPropertiesEXT host = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
    VkPhysicalDeviceProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &host};
    vkGetPhysicalDeviceProperties2(c.physical, &properties);
    if ((uintptr_t(memory.data()) | memory.size()) % host.minImportedHostPointerAlignment != 0)
        return fail("the driver can pin only larger pages");
    return buffer_open(c, Heap::host, std::ssize(memory), memory.data(), buffer);
}

// An integrated GPU may have a small heap of its own, beside the larger one that it takes from the RAM.
void ask_heaps(const Context& c, int64_t* free_bytes, int64_t* total_bytes) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                                    c.has_budget ? &budget : nullptr};
    vkGetPhysicalDeviceMemoryProperties2(c.physical, &properties);
    const uint32_t own = c.memory.memoryTypes[memory_type(c, Heap::device, UINT32_MAX)].heapIndex;
    *free_bytes = 0;
    *total_bytes = 0;
    for (uint32_t i = 0; i < c.memory.memoryHeapCount; i++) {
        if (i != own && !shares_ram(c)) continue;
        const auto bytes = int64_t(c.memory.memoryHeaps[i].size);
        *free_bytes += c.has_budget ? int64_t(budget.heapBudget[i]) - int64_t(budget.heapUsage[i]) : bytes;
        *total_bytes += bytes;
    }
}

}  // namespace spillway
