// A range of GPU memory that may be larger than the largest allocation, and so has several pieces. Offsets
// run through the pieces in order, and nothing may be placed across two of them.
#pragma once

#include "device/device.h"

namespace spillway {

struct Offsets {
    int64_t first = 0, end = 0;

    bool operator==(const Offsets&) const = default;
};

struct Region {
    std::vector<Bytes> pieces;
    int64_t bytes = 0;
};

Status allocate_region(const Device& gpu, int64_t bytes, Region* region);

// The piece that has this offset. Past the end it is empty.
Offsets piece_at(const Region& region, int64_t offset);
// From the offset to the end of its piece.
Bytes memory_at(const Region& region, int64_t offset);
// -1 if the address is outside the region.
int64_t offset_of(const Region& region, const uint8_t* address);

// The lowest offset from `first` on at which `bytes` fit within one piece, or -1.
int64_t find_room(const Region& region, int64_t first, int64_t bytes);

}  // namespace spillway
