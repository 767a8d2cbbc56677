// Routed experts in a fixed slab of RAM, filled from the drives. The layers whose experts are of one size
// share the slots of that size evenly, and each keeps its hottest. An expert that is leased stays where it
// is.
#pragma once

#include "experts/heat.h"
#include "store/reader.h"

namespace spillway {

struct RamSlot {
    uint8_t* memory = nullptr;
    int64_t bytes = 0;
    int32_t layer = -1, id = 0;  // of the expert that it holds, or is being filled with
    bool leased = false;
    bool fresh = false;       // read for this lease, and not yet used
    bool prefetched = false;  // and begun before its layer had chosen it
    bool spare = false;       // of no more use once it is released
    Urgency urgency = Urgency::idle;
    Read read;
};

struct RamLayer {
    std::vector<RamSlot*> slot_of;  // for each expert, or null
    int64_t slot_bytes = 0;
    int64_t slots = 0, unleased = 0;
};

struct RamCache {
    Reader* reader = nullptr;  // borrowed; it must stop before the cache goes
    std::span<const ExpertLayer> layers;
    Mapping slab;
    std::vector<int64_t> starts;  // of each slot that it may have, and then their end
    std::deque<RamSlot> slots;
    std::vector<RamLayer> held;  // for each layer
    std::vector<RamSlot*> empty, spare, leased;
    int64_t fresh = 0;
};

struct SlotLayout {
    // Where each slot starts, and then where the last ends. There is a slot for each expert, ordered so that
    // any number of the first slots gives the layers equal shares.
    std::vector<int64_t> starts = {0};
    int64_t least_slots = 0;  // the first so many have `least_of_each` of every size, or all of that size
};

// For the experts of each routed layer.
SlotLayout lay_out_slots(std::span<const std::span<const Expert>> layers, int64_t least_of_each);

// How many of the first slots fit so many bytes.
int64_t slots_within(const SlotLayout& layout, int64_t bytes);

// Takes the memory of the first `slots`, which must have one of every size.
Status ram_cache_open(Reader& reader, std::span<const ExpertLayer> layers, const SlotLayout& layout,
                      int64_t slots, RamCache* cache);
// Gives back the memory of all but the first `slots`, or takes it again, up to as many as at first. A change
// ends all leases.
void ram_cache_resize(RamCache& cache, int64_t slots);
void ram_cache_clear(RamCache& cache);
// Fills the empty slots with this rank's hottest experts, or with all of them if they fit, whenever the
// drives have nothing else to do.
void ram_cache_warm(RamCache& cache);
// The same, but if they all fit, it waits for them.
Status ram_cache_preload(RamCache& cache, const Monitor& monitor);

inline RamSlot* slot_of(const RamCache& cache, int64_t layer, int64_t id) {
    return cache.held[layer].slot_of[id];
}

// Whether slots come from other layers first. That suits experts that only pass through, or are only guessed
// at.
enum class Borrow { no, yes };

// Leases those of the experts that the cache has, and then starts to read the others, in order. It stops when
// no slot can be had, or when so many reads await their use that more would only flush the cache.
void lease_experts(RamCache& cache, int64_t layer, std::span<const int32_t> ids, Urgency urgency,
                   Borrow borrow);
void mark_used(RamCache& cache, RamSlot& slot);
void set_spare(RamCache& cache, RamSlot& slot, bool spare);
// Ends every lease, except on the experts of `layer` that have `uses`. An unused prefetch stops being read,
// and its slot becomes spare.
void release_all(RamCache& cache, int64_t layer = -1, std::span<const int32_t> uses = {});
void release(RamCache& cache, RamSlot& slot);

// The heat of the expert that the layer would give up next; 0 while the cache has room for it.
float coldest_heat(const RamCache& cache, int64_t layer);

}  // namespace spillway
