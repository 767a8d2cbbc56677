// Mapped memory, and the arenas carved from it.
#pragma once

#include <cassert>
#include <cstdint>
#include <memory>

#include "base/file.h"

namespace spillway {

constexpr int64_t kCacheLineBytes = 64;

// The NUMA stripes of numa.h. A file is mapped at a multiple of the period, so that its pages need not move
// again in the next run. The usual counts of nodes divide 48.
constexpr int64_t kStripeBytes = 2 << 20, kStripePeriodBytes = 48 * kStripeBytes;

constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
constexpr int64_t round_up(int64_t n, int64_t multiple) { return ceil_div(n, multiple) * multiple; }

struct Unmap {
    int64_t bytes;
    void operator()(uint8_t* base) const;
};
using Mapping = std::unique_ptr<uint8_t, Unmap>;

// Zeroed memory, on huge pages where the kernel allows. It costs nothing until it is touched.
Status map_memory(int64_t bytes, Mapping* mapping);
// The first `bytes` of a file, read-only.
Status map_file(const File& file, int64_t bytes, Mapping* mapping);
// Addresses that nothing else will get, for a file to be mapped over.
Status reserve_addresses(int64_t bytes, Mapping* mapping);
Status map_file_over(const File& file, uint8_t* base, int64_t bytes);
// Gives back the pages of mapped memory from a page boundary on. They then read as zeros again.
void release_from(const Mapping& memory, int64_t first_byte);
// Reads part of a mapped file in now rather than fault by fault. False on a read error.
bool populate(const uint8_t* start, int64_t bytes);

// A stack allocator over borrowed memory; lowering `used_bytes` frees. Without a base it hands out
// addresses that must not be read, and `peak_bytes` then says how much memory the same calls will need.
struct Arena {
    uint8_t* base = nullptr;
    int64_t capacity_bytes = INT64_MAX;
    int64_t used_bytes = 0;
    int64_t peak_bytes = 0;
};

uint8_t* take_bytes(Arena& arena, int64_t bytes);

template <class T>
T* take(Arena& arena, int64_t count) {
    return reinterpret_cast<T*>(take_bytes(arena, count * int64_t(sizeof(T))));
}

}  // namespace spillway
