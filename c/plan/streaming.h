// How RAM is divided when the host's weights are too large to be mapped. The trunk comes first, since each of
// its bytes that is kept saves a read for every token.
#pragma once

#include "experts/service.h"
#include "experts/streamer.h"
#include "plan/placement.h"

namespace spillway {

struct Streaming {
    bool is_used = false;
    int64_t room_bytes = 0;  // with the context full and the longest step

    // Steps of up to so many rows use only the start of the workspace, and leave `step_bytes` of RAM to the
    // weights.
    int64_t short_rows = 0, short_workspace_bytes = 0, step_bytes = 0;

    std::vector<ReadRequest> trunk;  // what the CPU's layers read, in order
    TrunkSizes sizes;
    int64_t fixed_bytes = 0;  // small weights, and what passes through the mapping on its way to a GPU
    SlotLayout slots;         // of the routed experts
};

inline int64_t most_slots(const Streaming& s) { return std::ssize(s.slots.starts) - 1; }

// Fills in the last group of members. `mlp_vram_bytes` is what the GPUs have for the dense and shared MLPs of
// the CPU's layers.
Streaming size_streaming(const Profile& profile, const Placement& placement, int64_t small_bytes,
                         int64_t mlp_vram_bytes);
int64_t least_room_bytes(const Streaming& streaming);

struct Division {
    int64_t kept_entries, slots;
    int64_t trunk_bytes;  // of RAM: the kept requests, the ring and the fixed bytes
};

// `lent_bytes` is what the state and the workspace are not using. Less of it never gives more requests or
// slots.
Division divide_room(const Streaming& streaming, int64_t lent_bytes);

// Reads the kept part of the trunk in, and makes the streamer the service's.
Status streamer_open(const Streaming& streaming, int64_t lent_bytes, const Checkpoint& checkpoint,
                     ExpertService& service, Streamer* streamer);
// `lent_bytes` is at most what it was at first.
void streamer_resize(const Streaming& streaming, int64_t lent_bytes, Streamer& streamer);

}  // namespace spillway
