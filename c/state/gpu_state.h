// The part of every page and fixed block that belongs to one GPU's layers. Only pages and blocks in use take
// VRAM, from the top of the GPU's memory down. Beyond `room_bytes` they take RAM, which the kernels read over
// the bus.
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
    int64_t room_bytes;                     // the most VRAM that state may take
    int64_t vram_bytes = 0, ram_bytes = 0;  // taken so far
    std::map<int64_t, int64_t> gaps = {};   // the bytes left unused at the start of a piece, by its offset
    Status failure = {};                    // set if RAM could not be allocated
};

inline int64_t placed_bytes(int64_t part_bytes) { return round_up(part_bytes, kSlotAlignBytes); }

// Gives that page or block an address, unless it has one. Returns whether this took more memory.
bool acquire(GpuState& state, StatePart& part, int64_t number);
void release(GpuState& state, StatePart& part, int64_t number);

}  // namespace spillway
