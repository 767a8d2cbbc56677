#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace spillway {

void Unmap::operator()(uint8_t* base) const { munmap(base, size_t(bytes)); }

// Null if it fails.
static uint8_t* map_anonymous(int64_t bytes, int protection) {
    void* base = mmap(nullptr, size_t(bytes), protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return base == MAP_FAILED ? nullptr : static_cast<uint8_t*>(base);
}

Status map_memory(int64_t bytes, Mapping* mapping) {
    bytes = std::max<int64_t>(bytes, 1);
    uint8_t* base = map_anonymous(bytes, PROT_READ | PROT_WRITE);
    if (!base) return fail("cannot reserve %s of memory: %s", human_bytes(bytes).c_str(), strerror(errno));
    madvise(base, size_t(bytes), MADV_HUGEPAGE);  // only a hint; streaming through 4 kB pages is slower
    *mapping = Mapping(base, Unmap{bytes});
    return {};
}

Status map_file(const File& file, int64_t bytes, Mapping* mapping) {
    TRY(reserve_addresses(bytes, mapping));
    return map_file_over(file, mapping->get(), bytes);
}

Status reserve_addresses(int64_t bytes, Mapping* mapping) {
    uint8_t* base = map_anonymous(bytes + kStripePeriodBytes, PROT_NONE);
    if (!base) return fail("cannot reserve %s of addresses: %s", human_bytes(bytes).c_str(), strerror(errno));
    const int64_t lead_bytes =
        kStripePeriodBytes - int64_t(reinterpret_cast<uintptr_t>(base) % kStripePeriodBytes);
    munmap(base, size_t(lead_bytes));
    munmap(base + lead_bytes + round_up(bytes, getpagesize()), size_t(kStripePeriodBytes - lead_bytes));
    *mapping = Mapping(base + lead_bytes, Unmap{bytes});
    return {};
}

Status map_file_over(const File& file, uint8_t* base, int64_t bytes) {
    if (mmap(base, size_t(bytes), PROT_READ, MAP_FIXED | MAP_SHARED, file.fd, 0) == MAP_FAILED)
        return fail("cannot map %s: %s", file.path.c_str(), strerror(errno));
    madvise(base, size_t(bytes), MADV_HUGEPAGE);
    return {};
}

void release_from(const Mapping& memory, int64_t first_byte) {
    first_byte = round_up(first_byte, getpagesize());
    if (const int64_t bytes = memory.get_deleter().bytes - first_byte; bytes > 0)
        madvise(memory.get() + first_byte, size_t(bytes), MADV_DONTNEED);
}

bool populate(const uint8_t* start, int64_t bytes) {
    const auto lead_bytes = int64_t(reinterpret_cast<uintptr_t>(start) % uintptr_t(getpagesize()));
    void* page = const_cast<uint8_t*>(start - lead_bytes);
    // Kernels before 5.14 answer EINVAL; their pages arrive on first use.
    return madvise(page, size_t(lead_bytes + bytes), MADV_POPULATE_READ) == 0 || errno != EFAULT;
}

uint8_t* take_bytes(Arena& arena, int64_t bytes) {
    const int64_t start = round_up(arena.used_bytes, kCacheLineBytes);
    arena.used_bytes = start + bytes;
    arena.peak_bytes = std::max(arena.peak_bytes, arena.used_bytes);
    assert(arena.used_bytes <= arena.capacity_bytes);
    // Not null even when measuring, since callers offset and compare what they are given.
    const uintptr_t base = arena.base ? reinterpret_cast<uintptr_t>(arena.base) : kCacheLineBytes;
    return reinterpret_cast<uint8_t*>(base + uintptr_t(start));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace spillway
