// The matrices that every token reads, when the model is too large to be mapped. The largest are kept in RAM.
// The others, if there is no room for them, are read again in every pass: they come through a ring, in the
// order of their use, and as far ahead as it holds.
#pragma once

#include <map>

#include "store/reader.h"

namespace spillway {

// The RAM that keeping the n largest requests takes, for each n. It depends only on their shapes.
struct TrunkSizes {
    std::vector<int64_t> kept_bytes;  // [n + 1]: of the n largest
};

TrunkSizes trunk_sizes(std::span<const ReadRequest> requests);
inline int64_t entry_count(const TrunkSizes& sizes) { return std::ssize(sizes.kept_bytes) - 1; }
int64_t ring_bytes(const TrunkSizes& sizes, int64_t kept);
int64_t least_trunk_bytes(const TrunkSizes& sizes);
// The most requests that can be kept beside the ring for the others. The room is at least least_trunk_bytes.
int64_t entries_to_keep(const TrunkSizes& sizes, int64_t room_bytes);

struct TrunkEntry {
    ReadRequest stored;
    int64_t rank = 0;          // by size
    int64_t ring_offset = -1;  // while it is in the ring
    Read read;
};

constexpr int64_t kRowsPerFetch = 32;

struct Trunk {
    Reader* reader = nullptr;  // borrowed; it must stop before the trunk goes
    TrunkSizes sizes;
    std::deque<TrunkEntry> requests;  // in the order of use
    std::map<ReadKey, size_t> index_of;
    int64_t kept = 0;
    Mapping memory, ring;
    std::deque<size_t> in_ring;  // oldest first

    Mapping row_memory;
    std::array<Read, kRowsPerFetch> row_reads;
};

// Reads the `kept` largest requests into RAM. The ring is sized so that trunk_resize can go down to
// `least_kept`.
Status trunk_open(Reader& reader, std::span<const ReadRequest> requests, int64_t kept, int64_t least_kept,
                  const Monitor& monitor, Trunk* trunk);
// Keeps fewer requests and gives their memory back, or more again, up to as many as at first.
void trunk_resize(Trunk& trunk, int64_t kept);
inline bool is_streaming(const Trunk& trunk) { return trunk.kept < std::ssize(trunk.requests); }
inline bool is_in_trunk(const Trunk& trunk, const ReadRequest& request) {
    return trunk.index_of.contains(key_of(request));
}

// Points the request at its bytes in RAM, which last until another is leased. One that the trunk does not
// know stays as it is.
Status trunk_lease(Trunk& trunk, ReadRequest& request);

// Reads up to kRowsPerFetch rows of a table that stays on its drive. They last until the next call.
Status fetch_rows(Trunk& trunk, const Weight& table, std::span<const int32_t> ids, Weight* rows);

}  // namespace spillway
