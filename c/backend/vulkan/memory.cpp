#include "backend/vulkan/memory.h"

namespace spillway {

// Types are listed best first. Every driver has one of each side, but host memory need not be cached.
static uint32_t memory_type(const Context& c, Side side, uint32_t allowed_types) {
    constexpr VkMemoryPropertyFlags kHost =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    const auto find = [&](VkMemoryPropertyFlags flags, uint32_t otherwise) {
        for (uint32_t i = 0; i < c.memory.memoryTypeCount; i++)
            if ((allowed_types >> i & 1) && (c.memory.memoryTypes[i].propertyFlags & flags) == flags)
                return i;
        return otherwise;
    };
    return side == Side::device ? find(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)
                                : find(kHost | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, find(kHost, find(0, 0)));
}

constexpr auto kHostHandle = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

static uint32_t importable_types(const Context& c, const void* memory) {
    const auto ask = reinterpret_cast<PFN_vkGetMemoryHostPointerPropertiesEXT>(
        vkGetDeviceProcAddr(c.device, "vkGetMemoryHostPointerPropertiesEXT"));
    VkMemoryHostPointerPropertiesEXT properties = {VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
    return ask(c.device, kHostHandle, memory, &properties) == VK_SUCCESS ? properties.memoryTypeBits : 0;
}

// On new memory, or else on `imported`.
static Status buffer_open(const Context& c, Side side, int64_t bytes, void* imported, Buffer* buffer) {
    const std::string doing =
        "taking " + human_bytes(bytes) + (side == Side::device ? " of VRAM" : " of RAM");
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
    const VkMemoryAllocateInfo memory = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                         memory_type(c, side, needs.memoryTypeBits)};
    TRY(create(c, vkAllocateMemory, memory, doing.c_str(), &buffer->memory));
    TRY(checked(vkBindBufferMemory(c.device, buffer->handle.get(), buffer->memory.get(), 0), doing.c_str()));
    const VkBufferDeviceAddressInfo address = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr,
                                               buffer->handle.get()};
    buffer->address = vkGetBufferDeviceAddress(c.device, &address);
    buffer->bytes = bytes;
    return {};
}

Status allocate(const Context& c, Side side, int64_t bytes, Buffer* buffer) {
    TRY(buffer_open(c, side, bytes, nullptr, buffer));
    if (side == Side::device) return {};
    void* mapped = nullptr;
    TRY(checked(vkMapMemory(c.device, buffer->memory.get(), 0, VK_WHOLE_SIZE, 0, &mapped), "mapping memory"));
    buffer->mapped = static_cast<uint8_t*>(mapped);
    return {};
}

int64_t free_device_bytes(const Context& c) {
    const uint32_t heap = c.memory.memoryTypes[memory_type(c, Side::device, UINT32_MAX)].heapIndex;
    if (!c.has_budget) return int64_t(c.memory.memoryHeaps[heap].size);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                                    &budget};
    vkGetPhysicalDeviceMemoryProperties2(c.physical, &properties);
    return int64_t(budget.heapBudget[heap]) - int64_t(budget.heapUsage[heap]);
}

Status shared_open(const Context& c, Bytes memory, bool overlapping, Shared* shared) {
    if (!c.can_import) return fail("the driver of %s cannot share host memory", c.properties.deviceName);
    VkPhysicalDeviceExternalMemoryHostPropertiesEXT host = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
    VkPhysicalDeviceProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &host};
    vkGetPhysicalDeviceProperties2(c.physical, &properties);
    const auto align_bytes = int64_t(host.minImportedHostPointerAlignment);
    if (uintptr_t(memory.data()) % align_bytes != 0) return fail("shared memory must start on a page");

    const int64_t bytes =
        std::min(std::ssize(memory) / align_bytes * align_bytes, (kMaxPages - kFirstSharedPage) * kPageBytes);
    const int64_t page_bytes = kPageBytes + (overlapping ? kOverlapBytes : 0);
    Shared opened = {memory.first(bytes)};
    for (int64_t start = 0; start < bytes; start += kPageBytes)
        TRY(buffer_open(c, Side::host, std::min(page_bytes, bytes - start), &memory[start],
                        &opened.pages.emplace_back()));
    *shared = std::move(opened);
    return {};
}

Status space_open(const Context& context, int64_t device_bytes, int64_t host_bytes, Space* space) {
    for (int64_t start = 0; start < device_bytes; start += kPageBytes) {
        Buffer& page = space->device.emplace_back();
        TRY(allocate(context, Side::device, std::min(kPageBytes + kOverlapBytes, device_bytes - start),
                     &page));
        space->pages.push_back(page.address);
    }
    TRY(allocate(context, Side::host, host_bytes, &space->host));
    for (int64_t start = 0; start < host_bytes; start += kPageBytes)
        space->pages.push_back(space->host.address + start);
    assert(std::ssize(space->pages) <= kFirstSharedPage);
    return {};
}

}  // namespace spillway
