#include "experts/ram_cache.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace spillway {

static int64_t largest_read_bytes(std::span<const Expert> experts) {
    int64_t bytes = 0;
    for (const Expert& e : experts) bytes = std::max(bytes, read_buffer_bytes(read_request(e)));
    return bytes;
}

// Rounds a size up to a larger one that is within a sixteenth of it. Few sizes are better, since each needs
// its minimum of slots and layers can share only slots of their own size.
static std::set<int64_t> slot_sizes(std::vector<int64_t> needs) {
    std::set<int64_t> sizes;
    std::ranges::sort(needs, std::greater());
    for (const int64_t bytes : needs)
        if (sizes.empty() || 16 * bytes < 15 * *sizes.begin()) sizes.insert(bytes);
    return sizes;
}

SlotLayout lay_out_slots(std::span<const std::span<const Expert>> layers, int64_t least_of_each) {
    std::vector<int64_t> needs(layers.size());
    std::ranges::transform(layers, needs.begin(), largest_read_bytes);
    const std::set<int64_t> sizes = slot_sizes(needs);
    size_t most_experts = 0;
    for (const std::span<const Expert> experts : layers)
        most_experts = std::max(most_experts, experts.size());

    SlotLayout layout;
    std::map<int64_t, int64_t> counts;
    std::vector<int64_t> later;
    for (size_t round = 0; round < most_experts; round++) {
        for (size_t l = 0; l < layers.size(); l++) {
            if (round >= layers[l].size()) continue;
            const int64_t bytes = *sizes.lower_bound(needs[l]), earlier = counts[bytes]++;
            if (earlier < least_of_each)
                layout.starts.push_back(layout.starts.back() + bytes);
            else
                later.push_back(bytes);
        }
    }
    layout.least_slots = std::ssize(layout.starts) - 1;
    for (const int64_t bytes : later) layout.starts.push_back(layout.starts.back() + bytes);
    return layout;
}

int64_t slots_within(const SlotLayout& layout, int64_t bytes) {
    return std::max<int64_t>(0, std::ranges::upper_bound(layout.starts, bytes) - layout.starts.begin() - 1);
}

Status ram_cache_open(Reader& reader, std::span<const ExpertLayer> layers, const SlotLayout& layout,
                      int64_t slots, RamCache* cache) {
    cache->reader = &reader;
    cache->layers = layers;
    cache->starts.assign(layout.starts.begin(), layout.starts.begin() + slots + 1);
    TRY(map_memory(cache->starts.back(), &cache->slab));
    std::set<int64_t> sizes;
    for (int64_t i = 0; i < slots; i++) sizes.insert(cache->starts[i + 1] - cache->starts[i]);
    for (const ExpertLayer& layer : layers) {
        const auto size = sizes.lower_bound(largest_read_bytes(layer.experts));
        cache->held.push_back({std::vector<RamSlot*>(layer.experts.size()), size == sizes.end() ? 0 : *size});
    }
    ram_cache_resize(*cache, slots);
    cache->spare.reserve(slots);
    cache->leased.reserve(slots);
    return {};
}

void set_spare(RamCache& cache, RamSlot& slot, bool spare) {
    if (slot.spare == spare) return;
    slot.spare = spare;
    if (spare)
        cache.spare.push_back(&slot);
    else
        std::erase(cache.spare, &slot);
}

static void evict(RamCache& cache, RamSlot& slot) {
    read_cancel(*cache.reader, slot.read);
    set_spare(cache, slot, false);
    cache.held[slot.layer].slot_of[slot.id] = nullptr;
    cache.held[slot.layer].unleased--;
    cache.held[slot.layer].slots--;
    slot.layer = -1;
}

void ram_cache_resize(RamCache& cache, int64_t slots) {
    if (slots == std::ssize(cache.slots)) return;
    release_all(cache);
    for (int64_t i = std::ssize(cache.slots); i < slots; i++) {
        cache.empty.push_back(&cache.slots.emplace_back());
        cache.empty.back()->memory = cache.slab.get() + cache.starts[i];
        cache.empty.back()->bytes = cache.starts[i + 1] - cache.starts[i];
    }
    // The lowest slots survive a shrink, so they are filled first.
    std::ranges::sort(cache.empty, std::greater(), &RamSlot::memory);
    for (; std::ssize(cache.slots) > slots; cache.slots.pop_back()) {
        RamSlot& last = cache.slots.back();
        if (last.layer >= 0) evict(cache, last);
        std::erase(cache.empty, &last);
    }
    release_from(cache.slab, cache.starts[slots]);
}

void ram_cache_clear(RamCache& cache) {
    release_all(cache);
    for (RamSlot& slot : cache.slots)
        if (slot.layer >= 0) {
            evict(cache, slot);
            cache.empty.push_back(&slot);
        }
}

static RamSlot* coldest_slot(const RamCache& cache, int64_t layer) {
    const std::vector<float>& heat = cache.layers[layer].heat;
    const std::vector<RamSlot*>& slots = cache.held[layer].slot_of;
    int64_t coldest = -1;
    for (int64_t id = 0; id < std::ssize(slots); id++)
        if (slots[id] && (coldest < 0 || heat[id] < heat[coldest]) && !slots[id]->leased) coldest = id;
    return coldest < 0 ? nullptr : slots[coldest];
}

// The last in the list that is of the layer's size, or null.
static RamSlot* empty_slot(const RamCache& cache, int64_t layer) {
    const auto found = std::ranges::find(cache.empty.rbegin(), cache.empty.rend(),
                                         cache.held[layer].slot_bytes, &RamSlot::bytes);
    return found == cache.empty.rend() ? nullptr : *found;
}

float coldest_heat(const RamCache& cache, int64_t layer) {
    const RamSlot* slot = empty_slot(cache, layer) ? nullptr : coldest_slot(cache, layer);
    return slot ? cache.layers[layer].heat[slot->id] : 0;
}

// Among the layers with the same slot size, the one with the most unleased slots. With Borrow::no, the asking
// layer evicts its own if it has at least as many slots in all.
static int64_t layer_to_evict_from(const RamCache& cache, int64_t layer, Borrow borrow) {
    const RamLayer& own = cache.held[layer];
    const auto to_give = [&](const RamLayer& other) {
        return other.slot_bytes == own.slot_bytes ? other.unleased : -1;
    };
    const int64_t fullest = std::ranges::max_element(cache.held, {}, to_give) - cache.held.begin();
    return borrow == Borrow::no && own.unleased > 0 && own.slots >= cache.held[fullest].slots ? layer
                                                                                              : fullest;
}

// An empty slot, else a spare one, else a layer's coldest.
static RamSlot* take_slot(RamCache& cache, int64_t layer, Borrow borrow) {
    if (RamSlot* slot = empty_slot(cache, layer)) {
        cache.empty.erase(std::find(cache.empty.rbegin(), cache.empty.rend(), slot).base() - 1);
        return slot;
    }
    const auto spare = std::ranges::find_if(cache.spare, [&](const RamSlot* slot) {
        return slot->bytes == cache.held[layer].slot_bytes && !slot->leased &&
               !is_in_flight(*cache.reader, slot->read);
    });
    RamSlot* slot =
        spare != cache.spare.end() ? *spare : coldest_slot(cache, layer_to_evict_from(cache, layer, borrow));
    if (slot) evict(cache, *slot);
    return slot;
}

static void start_reading(RamCache& cache, RamSlot& slot, Urgency urgency) {
    slot.urgency = urgency;
    read_start(*cache.reader, slot.read, read_request(cache.layers[slot.layer].experts[slot.id]), slot.memory,
               urgency);
}

static RamSlot* fill_slot(RamCache& cache, int64_t layer, int32_t id, Urgency urgency, Borrow borrow) {
    RamSlot* slot = take_slot(cache, layer, borrow);
    if (!slot) return nullptr;
    slot->layer = int32_t(layer);
    slot->id = id;
    cache.held[layer].slot_of[id] = slot;
    cache.held[layer].unleased++;
    cache.held[layer].slots++;
    start_reading(cache, *slot, urgency);
    return slot;
}

static std::vector<int32_t> own_ids(const ExpertLayer& layer) {
    std::vector<int32_t> ids(is_routed(layer) ? layer.experts.size() : 0);
    std::iota(ids.begin(), ids.end(), 0);
    std::erase_if(ids, [&](int32_t id) { return rank_of(layer, id) != kLocal; });
    return ids;
}

static bool has_room_for_all(const RamCache& cache) {
    size_t experts = 0;
    for (const ExpertLayer& layer : cache.layers) experts += own_ids(layer).size();
    return experts <= cache.slots.size();
}

void ram_cache_warm(RamCache& cache) {
    std::vector<std::vector<int32_t>> hottest_first;
    const bool takes_all = has_room_for_all(cache);
    size_t most = 0;
    for (const ExpertLayer& layer : cache.layers) {
        std::vector<int32_t>& ids = hottest_first.emplace_back(own_ids(layer));
        if (!takes_all) std::erase_if(ids, [&](int32_t id) { return layer.heat[id] == 0; });
        std::ranges::sort(ids, {}, [&](int32_t id) { return -layer.heat[id]; });
        most = std::max(most, ids.size());
    }
    for (size_t rank = 0; rank < most; rank++) {
        for (int64_t layer = 0; layer < std::ssize(hottest_first) && !cache.empty.empty(); layer++) {
            const std::vector<int32_t>& ids = hottest_first[layer];
            if (rank < ids.size() && !slot_of(cache, layer, ids[rank]) && empty_slot(cache, layer))
                fill_slot(cache, layer, ids[rank], Urgency::idle, Borrow::no);
        }
    }
}

static void set_urgency(RamCache& cache, RamSlot& slot, Urgency urgency) {
    if (slot.urgency != urgency) read_requeue(*cache.reader, slot.read, urgency);
    slot.urgency = urgency;
}

Status ram_cache_preload(RamCache& cache, const Monitor& monitor) {
    ram_cache_warm(cache);
    if (!has_room_for_all(cache)) return {};
    int64_t done_bytes = 0, all_bytes = 0;
    for (RamSlot& slot : cache.slots) {
        if (slot.layer < 0) continue;
        set_urgency(cache, slot, Urgency::ahead);
        all_bytes += slot.bytes;
    }
    for (const RamSlot& slot : cache.slots) {
        if (slot.layer < 0) continue;
        if (is_cancelled(monitor)) return cancelled();
        TRY(read_wait(*cache.reader, slot.read));
        done_bytes += slot.bytes;
        progress(monitor, "loading", done_bytes, all_bytes, Unit::bytes);
    }
    return {};
}

static void lease(RamCache& cache, RamSlot& slot, Urgency urgency, bool just_started) {
    if (!slot.leased) {
        slot.leased = true;
        cache.leased.push_back(&slot);
        cache.held[slot.layer].unleased--;
        if (!just_started && is_complete(slot.read) && !slot.read.status.ok())
            start_reading(cache, slot, urgency);
        slot.fresh = just_started || !is_complete(slot.read);
        slot.prefetched = slot.fresh && urgency != Urgency::needed;
        cache.fresh += slot.fresh;
    }
    set_urgency(cache, slot, urgency);
}

// The limit on reads that await their use. A layer's worth keeps the drives busy through the next layer's
// attention. They may take half of the cache, or all of a very small one.
static int64_t max_fresh_slots(const RamCache& cache, int64_t layer) {
    constexpr int64_t kSmallCacheSlots = 32;
    return std::min(std::ssize(cache.layers[layer].experts),
                    std::max(kSmallCacheSlots, std::ssize(cache.slots) / 2));
}

void lease_experts(RamCache& cache, int64_t layer, std::span<const int32_t> ids, Urgency urgency,
                   Borrow borrow) {
    for (const int32_t id : ids)
        if (RamSlot* slot = slot_of(cache, layer, id)) lease(cache, *slot, urgency, false);
    for (const int32_t id : ids) {
        if (slot_of(cache, layer, id)) continue;
        RamSlot* slot = cache.fresh < max_fresh_slots(cache, layer)
                            ? fill_slot(cache, layer, id, urgency, borrow)
                            : nullptr;
        if (!slot) return;
        lease(cache, *slot, urgency, true);
    }
}

void mark_used(RamCache& cache, RamSlot& slot) {
    cache.fresh -= std::exchange(slot.fresh, false);
    set_spare(cache, slot, false);
}

void release(RamCache& cache, RamSlot& slot) {
    if (slot.fresh) {
        mark_used(cache, slot);
        set_spare(cache, slot, true);
    }
    set_urgency(cache, slot, Urgency::parked);
    slot.leased = false;
    std::erase(cache.leased, &slot);
    cache.held[slot.layer].unleased++;
}

void release_all(RamCache& cache, int64_t layer, std::span<const int32_t> uses) {
    for (size_t i = cache.leased.size(); i-- > 0;)
        if (RamSlot& slot = *cache.leased[i]; slot.layer != layer || uses[slot.id] == 0) release(cache, slot);
}

}  // namespace spillway
