#include "experts/vram_cache.h"

namespace spillway {

void divide_slots(VramCache& cache, std::span<const ExpertLayer> layers, std::span<const int64_t> cached,
                  const CacheMemory& memory) {
    int64_t all_bytes = 0, most_experts = 0, mlp_end = 0;
    for (const int64_t i : cached) {
        const int64_t bytes = slot_bytes(layers[i].experts[0]);
        if (is_routed(layers[i])) {
            all_bytes += bytes * std::ssize(layers[i].experts);
            most_experts = std::max(most_experts, std::ssize(layers[i].experts));
            continue;
        }
        const int64_t first = find_room(memory.mlps, mlp_end, bytes);
        if (first < 0) continue;
        cache.layers[i].empty = {memory_at(memory.mlps, first).data()};
        cache.layers[i].slots = 1;
        mlp_end = first + bytes;
    }
    const int64_t spare_bytes = std::clamp<int64_t>(memory.experts.bytes - all_bytes, 0, memory.clear_bytes);
    int64_t end = spare_bytes / kSlotAlignBytes * kSlotAlignBytes;
    for (int64_t round = 0; round < std::min(most_experts, memory.most_slots); round++) {
        for (const int64_t i : cached) {
            if (!is_routed(layers[i]) || round >= std::ssize(layers[i].experts)) continue;
            const int64_t bytes = slot_bytes(layers[i].experts[0]),
                          first = find_room(memory.experts, end, bytes);
            if (first < 0) return;
            end = first + bytes;
            cache.slots.push_back({memory_at(memory.experts, first).data(), {first, end}, i});
        }
    }
}

static bool lies_within(const VramSlot& slot, Offsets window) {
    return slot.offsets.first >= window.first && slot.offsets.end <= window.end;
}

bool changes_slots(const VramCache& cache, Offsets window) {
    if (window == cache.window) return false;
    return std::ranges::any_of(
        cache.slots, [&](const VramSlot& slot) { return slot.is_usable != lies_within(slot, window); });
}

bool set_window(VramCache& cache, Offsets window) {
    bool has_gained = false;
    cache.window = window;
    for (VramSlot& slot : cache.slots) {
        if (slot.is_usable == lies_within(slot, window)) continue;
        slot.is_usable = !slot.is_usable;
        VramLayer& held = cache.layers[slot.layer];
        held.slots += slot.is_usable ? 1 : -1;
        has_gained |= slot.is_usable;
        const auto holder = std::ranges::find(held.slot_of, slot.address);
        if (holder != held.slot_of.end()) vacate(held, holder - held.slot_of.begin());
        if (slot.is_usable)
            held.empty.push_back(slot.address);
        else
            std::erase(held.empty, slot.address);
    }
    return has_gained;
}

int64_t coldest_resident(const VramLayer& held, const ExpertLayer& layer, std::span<const int32_t> uses) {
    int64_t coldest = -1;
    for (int64_t id = 0; id < std::ssize(held.slot_of); id++)
        if (held.published[id] && uses[id] == 0 && (coldest < 0 || layer.heat[id] < layer.heat[coldest]))
            coldest = id;
    return coldest;
}

uint8_t* occupy(VramLayer& held, int64_t id) {
    held.slot_of[id] = held.empty.back();
    held.empty.pop_back();
    return held.slot_of[id];
}

void vacate(VramLayer& held, int64_t id) {
    held.published[id] = nullptr;
    if (held.slot_of[id]) held.empty.push_back(std::exchange(held.slot_of[id], nullptr));
}

}  // namespace spillway
