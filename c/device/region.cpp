#include "device/region.h"

namespace spillway {

Status allocate_region(const Device& gpu, int64_t bytes, Region* region) {
    *region = {.bytes = bytes};
    for (int64_t left = bytes; left > 0; left -= std::ssize(region->pieces.back()))
        TRY(gpu.table->allocate(gpu.self(), std::min(left, gpu.piece_bytes), &region->pieces.emplace_back()));
    return {};
}

// All pieces but the last have one size.
Offsets piece_at(const Region& region, int64_t offset) {
    if (offset >= region.bytes) return {region.bytes, region.bytes};
    const int64_t piece_bytes = std::ssize(region.pieces[0]), first = offset / piece_bytes * piece_bytes;
    return {first, std::min(region.bytes, first + piece_bytes)};
}

Bytes memory_at(const Region& region, int64_t offset) {
    if (offset >= region.bytes) return {};
    const int64_t piece_bytes = std::ssize(region.pieces[0]);
    return region.pieces[offset / piece_bytes].subspan(offset % piece_bytes);
}

int64_t offset_of(const Region& region, const uint8_t* address) {
    int64_t first = 0;
    for (const Bytes& piece : region.pieces) {
        if (any_holds({&piece, 1}, address)) return first + (address - piece.data());
        first += std::ssize(piece);
    }
    return -1;
}

int64_t find_room(const Region& region, int64_t first, int64_t bytes) {
    for (; first + bytes <= region.bytes; first = piece_at(region, first).end)
        if (first + bytes <= piece_at(region, first).end) return first;
    return -1;
}

}  // namespace spillway
