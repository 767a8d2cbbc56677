// The experts that a GPU keeps. Its slots lie between the workspace, which grows from below with a long step,
// and the state, which grows from above. Either takes slots away, and gives them back.
#pragma once

#include <deque>

#include "device/region.h"
#include "experts/heat.h"

namespace spillway {

struct VramLayer {
    std::vector<uint8_t*> slot_of;  // for each expert, or null
    // The same, for the experts whose upload has ended or is waited for. The GPU's mailboxes read it.
    const uint8_t** published = nullptr;
    std::vector<uint8_t*> empty = {};
    int64_t slots = 0;
};

struct VramSlot {
    uint8_t* address;
    Offsets offsets;
    int64_t layer;
    bool is_usable = false;
};

struct OpenFill {  // uploads that no job waits for
    int64_t layer;
    std::vector<int32_t> ids;
};

struct VramCache {
    std::vector<VramLayer> layers;
    std::vector<VramSlot> slots;  // of routed experts, in rising order
    Offsets window;
    std::deque<OpenFill> fills;  // that have not been seen to end, the oldest first
};

struct CacheMemory {
    Region mlps, experts;
    int64_t clear_bytes = 0;
    Offsets window = {0, experts.bytes};
    int64_t most_slots = INT64_MAX;  // for each layer
};

// Gives the `cached` layers their slots. An MLP saves the most time for its size, so it has memory of its
// own. The routed layers' slots alternate, so that a shrinking window takes from all layers evenly, which
// keeps both the GPU and the CPU busy in each. They are unusable until set_window. If memory is left over,
// they begin above `clear_bytes`, out of the workspace's way.
void divide_slots(VramCache& cache, std::span<const ExpertLayer> layers, std::span<const int64_t> cached,
                  const CacheMemory& memory);

// Whether `set_window` would change anything.
bool changes_slots(const VramCache& cache, Offsets window);
// Only the slots within the window are usable from now on. Returns whether any were gained.
bool set_window(VramCache& cache, Offsets window);

// The coldest published expert that has no `uses`, or -1.
int64_t coldest_resident(const VramLayer& held, const ExpertLayer& layer, std::span<const int32_t> uses);
// Gives the expert an empty slot.
uint8_t* occupy(VramLayer& held, int64_t id);
void vacate(VramLayer& held, int64_t id);

}  // namespace spillway
