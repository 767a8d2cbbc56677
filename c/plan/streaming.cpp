#include "plan/streaming.h"

namespace spillway {

Streaming size_streaming(const Profile& profile, const Placement& placement, int64_t small_bytes,
                         int64_t mlp_vram_bytes) {
    Streaming s;
    std::set<ReadKey> seen;
    int64_t passing_bytes = 0;
    for (const TrunkUse& use : profile.trunk) {
        if (use.layer >= placement.first_gpu_layer || !seen.insert(key_of(use.request)).second) continue;
        if (const int64_t bytes = slot_bytes(expert_of(use.request)); use.is_mlp && bytes <= mlp_vram_bytes) {
            mlp_vram_bytes -= bytes;
            passing_bytes = std::max(passing_bytes, bytes);
        } else {
            s.trunk.push_back(use.request);
        }
    }
    s.sizes = trunk_sizes(s.trunk);
    s.fixed_bytes = small_bytes + passing_bytes;
    if (placement.holds_experts) return s;
    s.slots = profile.slots;
    return s;
}

static int64_t least_slot_bytes(const Streaming& s) { return s.slots.starts[s.slots.least_slots]; }
static int64_t reserved_bytes(const Streaming& s) { return s.fixed_bytes + least_slot_bytes(s); }

int64_t least_room_bytes(const Streaming& s) { return reserved_bytes(s) + least_trunk_bytes(s.sizes); }

Division divide_room(const Streaming& s, int64_t lent_bytes) {
    int64_t kept = entries_to_keep(s.sizes, s.room_bytes - reserved_bytes(s));
    const int64_t ring = ring_bytes(s.sizes, kept),
                  free_bytes = s.room_bytes + lent_bytes - reserved_bytes(s) - ring;
    while (kept < entry_count(s.sizes) && s.sizes.kept_bytes[kept + 1] <= free_bytes) kept++;
    const int64_t left_bytes =
        kept == entry_count(s.sizes) ? std::max<int64_t>(0, free_bytes - s.sizes.kept_bytes[kept]) : 0;
    return {kept, slots_within(s.slots, least_slot_bytes(s) + left_bytes),
            s.sizes.kept_bytes[kept] + ring + s.fixed_bytes};
}

Status streamer_open(const Streaming& s, int64_t lent_bytes, const Checkpoint& checkpoint,
                     ExpertService& service, Streamer* streamer) {
    const Division now = divide_room(s, lent_bytes), at_last = divide_room(s, 0);
    streamer->checkpoint = &checkpoint;
    checkpoint_unmap_pages(checkpoint);
    TRY(reader_open(checkpoint.shards, &streamer->reader));
    TRY(trunk_open(streamer->reader, s.trunk, now.kept_entries, at_last.kept_entries, service.monitor,
                   &streamer->trunk));
    TRY(ram_cache_open(streamer->reader, service.layers, s.slots, now.slots, &streamer->experts));
    service.streamer = streamer;
    service_pin(service, {streamer->experts.slab.get(), size_t(s.slots.starts[at_last.slots])});
    return {};
}

void streamer_resize(const Streaming& s, int64_t lent_bytes, Streamer& streamer) {
    const Division division = divide_room(s, lent_bytes);
    const bool grows = division.slots > std::ssize(streamer.experts.slots);
    trunk_resize(streamer.trunk, division.kept_entries);
    ram_cache_resize(streamer.experts, division.slots);
    if (grows) ram_cache_warm(streamer.experts);
}

}  // namespace spillway
