#include "engine/streaming.h"

namespace spillway {

constexpr int64_t kLeastSlots = 8;

Streaming survey_streaming(const Survey& survey, const Placement& placement, int64_t small_bytes,
                           int64_t mlp_vram_bytes) {
    Streaming s;
    std::set<ParcelKey> seen;
    int64_t passing_bytes = 0;
    for (const TrunkUse& use : survey.trunk) {
        if (use.layer >= placement.first_gpu_layer || !seen.insert(key_of(use.parcel)).second) continue;
        if (const int64_t bytes = slot_bytes(expert_of(use.parcel)); use.is_mlp && bytes <= mlp_vram_bytes) {
            mlp_vram_bytes -= bytes;
            passing_bytes = std::max(passing_bytes, bytes);
        } else {
            s.trunk.push_back(use.parcel);
        }
    }
    s.sizes = trunk_sizes(s.trunk);
    s.fixed_bytes = small_bytes + passing_bytes;
    if (placement.experts) return s;
    s.slot_bytes = survey.routed_landing_bytes;
    s.most_slots = survey.routed_experts;
    s.least_slots = std::min(s.most_slots, std::max(kLeastSlots, 2 * survey.top_k));
    return s;
}

static int64_t reserved_bytes(const Streaming& s) { return s.fixed_bytes + s.least_slots * s.slot_bytes; }

int64_t least_room_bytes(const Streaming& s) { return reserved_bytes(s) + least_trunk_bytes(s.sizes); }

Division divide_room(const Streaming& s, int64_t lent_bytes) {
    int64_t kept = parcels_to_keep(s.sizes, s.room_bytes - reserved_bytes(s));
    const int64_t ring = ring_bytes(s.sizes, kept),
                  free_bytes = s.room_bytes + lent_bytes - reserved_bytes(s) - ring;
    while (kept < parcel_count(s.sizes) && s.sizes.kept_bytes[kept + 1] <= free_bytes) kept++;
    const int64_t left_bytes =
        kept == parcel_count(s.sizes) ? std::max<int64_t>(0, free_bytes - s.sizes.kept_bytes[kept]) : 0;
    return {kept, s.slot_bytes ? std::min(s.most_slots, s.least_slots + left_bytes / s.slot_bytes) : 0,
            s.sizes.kept_bytes[kept] + ring + s.fixed_bytes};
}

Status supply_open(const Streaming& s, int64_t lent_bytes, const Checkpoint& checkpoint, Chain& chain,
                   Supply* supply) {
    const Division now = divide_room(s, lent_bytes), at_last = divide_room(s, 0);
    supply->checkpoint = &checkpoint;
    checkpoint_unmap_pages(checkpoint);
    TRY(reader_open(checkpoint.shards, &supply->reader));
    TRY(trunk_open(supply->reader, s.trunk, now.kept_parcels, at_last.kept_parcels, chain.monitor,
                   &supply->trunk));
    TRY(ram_cache_open(supply->reader, chain.layers, s.slot_bytes, now.slots, &supply->experts));
    chain.supply = supply;
    chain_share(chain, {supply->experts.slab.get(), size_t(at_last.slots * s.slot_bytes)});  // it gets pinned
    return {};
}

void supply_resize(const Streaming& s, int64_t lent_bytes, Supply& supply) {
    const Division division = divide_room(s, lent_bytes);
    const bool grows = division.slots > std::ssize(supply.experts.slots);
    trunk_resize(supply.trunk, division.kept_parcels);
    ram_cache_resize(supply.experts, division.slots);
    if (grows) ram_cache_warm(supply.experts);
}

}  // namespace spillway
