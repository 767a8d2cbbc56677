// A GPU's part of every page and fixed block: that of its layers. It takes VRAM only for those in use, from
// the top of the GPU's memory down. Beyond its room it takes RAM, which the GPU's kernels then read over the
// bus.
#pragma once

#include <map>
#include <set>

#include "device/region.h"

namespace spillway {

struct StatePart {  // of each page, or of each fixed block
    int64_t first_byte = 0, bytes = 0;
    std::vector<uint8_t*> addresses = {};  // by number; null while not in use
    std::set<int64_t> free_in_vram = {};   // offsets
    std::vector<uint8_t*> free_in_ram = {};
};

struct GpuState {
    const Device* gpu;  // borrowed
    StatePart pages, blocks;
    Region memory;
    int64_t room_bytes;                     // at its top
    int64_t vram_bytes = 0, ram_bytes = 0;  // that it has taken
    std::map<int64_t, int64_t> gaps = {};   // the bytes left unused at the start of a piece, by its offset
    Status failure = {};                    // to take RAM
};

inline int64_t placed_bytes(int64_t part_bytes) { return round_up(part_bytes, kSlotAlignBytes); }

// Gives that page or block an address, unless it has one. Returns whether this took more memory.
bool acquire(GpuState& state, StatePart& part, int64_t number);
void release(GpuState& state, StatePart& part, int64_t number);

}  // namespace spillway
