// Buffers, and the paged space of shaders/interface.h that is made of them.
#pragma once

#include "backend/vulkan/context.h"
#include "interface.h"

namespace spillway {

struct Buffer {
    Owned<VkDeviceMemory, vkFreeMemory> memory;
    Owned<VkBuffer, vkDestroyBuffer> handle;
    int64_t bytes = 0;
    uint64_t address = 0;
    uint8_t* mapped = nullptr;  // if it is in host memory
};

enum class Side { device, host };

Status allocate(const Context& context, Side side, int64_t bytes, Buffer* buffer);

// What the driver says is free or, if it does not say, all of the device's memory.
int64_t free_device_bytes(const Context& context);

constexpr int64_t kPageBytes = int64_t(1) << kPageBits;
constexpr int64_t kOverlapBytes = kMaxWidth * int64_t(sizeof(float));
constexpr int64_t kMaxPages = 8192, kFirstSharedPage = 2048;
constexpr int64_t kPageTableBytes = kMaxPages * int64_t(sizeof(uint64_t));

// Host memory of the caller's that the device addresses where it lies.
struct Shared {
    Bytes memory;
    std::vector<Buffer> pages;
};

// The pages overlap only if shaders are to read them.
Status shared_open(const Context& context, Bytes memory, bool overlapping, Shared* shared);

// Where the bytes begin in `shared.memory`, or -1 unless they are all there.
inline int64_t shared_position(const Shared& shared, const void* start, int64_t bytes) {
    const uint64_t position = uintptr_t(start) - uintptr_t(shared.memory.data());
    return position < shared.memory.size() && position + bytes <= shared.memory.size() ? int64_t(position)
                                                                                       : -1;
}

// Device memory from offset 0, which begins with the page table; then one buffer of host memory; and from
// kFirstSharedPage on, what is shared.
struct Space {
    std::vector<Buffer> device;  // a page each
    Buffer host;
    std::vector<uint64_t> pages;  // their addresses, short of the shared ones
};

// The size of the largest space whose device memory, overlaps included, is at most `bytes`.
constexpr int64_t space_within(int64_t bytes) { return bytes - bytes / kPageBytes * kOverlapBytes; }

// The page table has yet to be uploaded.
Status space_open(const Context& context, int64_t device_bytes, int64_t host_bytes, Space* space);

inline uint64_t address_of(const Space& space, uint64_t offset) {
    return space.pages[offset / kPageBytes] + offset % kPageBytes;
}

// The pointers of slots, and of weights that have been placed in a space, are offsets.
inline uint64_t offset_of(const uint8_t* placed) { return reinterpret_cast<uintptr_t>(placed); }

inline uint8_t* placed_at(int64_t offset) {
    return reinterpret_cast<uint8_t*>(offset);  // NOLINT(performance-no-int-to-ptr)
}

inline uint64_t offset_of_host(const Space& space, const void* p) {
    return space.device.size() * kPageBytes + (static_cast<const uint8_t*>(p) - space.host.mapped);
}

}  // namespace spillway
