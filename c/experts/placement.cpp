// Which device takes each task of a round.
#include "base/os.h"
#include "experts/streamer.h"

namespace spillway {

Tier* holder_of(Chain& chain, int64_t layer, int32_t id) {
    for (Tier& tier : chain.tiers)
        if (!is_cpu(tier) && is_available(tier) && tier.layers[layer].slot_of[id]) return &tier;
    return nullptr;
}

static bool has_kernels(const CallState& t, Tier& tier, const ExpertTask& task) {
    const Device& device = *tier.device;
    if (takes_expert(device, *task.expert, t.call.experts[0])) return true;
    if (!std::exchange(tier.said_why_it_declines, true))
        notice(t.chain.monitor, strf("%s has no kernel for some experts' formats; they go down the chain",
                                     backend_name(device.backend)));
    t.chain.counts.fallbacks += task.count;
    return false;
}

// So that the two caches hold different experts, the RAM's copy of one that a GPU has is the first to go.
static void note_residence(Chain& chain, int64_t layer, int64_t id, bool on_gpu) {
    if (!chain.streamer) return;
    RamCache& cache = chain.streamer->experts;
    if (RamSlot* slot = slot_of(cache, layer, id)) set_spare(cache, *slot, on_gpu);
}

// While RAM is short, what a GPU gives up may be in no cache at all, and one read from a drive costs more
// than many uses on the GPU save. So it gives up only what the RAM has, or would not keep either.
bool give_up(Chain& chain, Tier& tier, int64_t layer, int64_t id) {
    constexpr float kNegligibleHeat = 0.25f;
    const Streamer* streamer = chain.streamer;
    if (streamer && !slot_of(streamer->experts, layer, id) &&
        chain.layers[layer].heat[id] > coldest_heat(streamer->experts, layer) + kNegligibleHeat)
        return false;
    vacate(tier.layers[layer], id);
    note_residence(chain, layer, id, false);
    return true;
}

uint8_t* admit(Chain& chain, Tier& tier, int64_t layer, int64_t id) {
    Residency& residency = tier.layers[layer];
    residency.slot_of[id] = residency.empty.back();
    residency.empty.pop_back();
    note_residence(chain, layer, id, true);
    return residency.slot_of[id];
}

// An upload pays if the round ends sooner for it, or if keeping the expert should win the delay back. In the
// latter case, and wherever it gains, this empties a slot for it.
static bool upload_pays(const CallState& t, Tier& tier, const ExpertTask& task, double delay_seconds) {
    const Chain& chain = t.chain;
    const bool can_pass = slot_bytes(*task.expert) <= chain.limits.slot_bytes;
    if (chain.upload_tokens > 0) return can_pass && task.count >= chain.upload_tokens;
    if (!tier.shared.empty() && !is_shared(tier, *task.expert) && t.call.short_spans)
        return false;  // its cost is another
    const ExpertLayer& layer = chain.layers[t.layer];
    if (const int64_t victim = coldest_resident(tier.layers[t.layer], layer, chain.uses); victim >= 0) {
        const double gain_seconds = keeping_gain_seconds(chain.cpu_cost[true], expert_bytes(*task.expert),
                                                         layer.heat[id_of(t, task)] - layer.heat[victim]);
        if (gain_seconds > std::max(delay_seconds, 0.0) && give_up(t.chain, tier, t.layer, victim))
            return true;
    }
    return can_pass && delay_seconds < 0;
}

// Whether the tier takes a task whose expert it lacks, and if so, where the expert will lie.
static bool offer(const CallState& t, Tier& tier, ExpertTask& task, Loads& loads) {
    if (!has_kernels(t, tier, task)) return false;
    if (tier.device->reads_ram) return slot_bytes(*task.expert) <= t.chain.limits.slot_bytes;
    Residency& residency = tier.layers[t.layer];
    const Loads after = with_upload(loads, t.chain.cpu_cost[t.call.short_spans], tier.bus[t.call.short_spans],
                                    expert_bytes(*task.expert), task.count);
    if (residency.empty.empty() && !upload_pays(t, tier, task, longest(after) - longest(loads))) return false;
    loads = after;
    task.upload = true;
    if (!residency.empty.empty()) task.slot = admit(t.chain, tier, t.layer, id_of(t, task));
    return true;
}

// Once the CPU computes anything, its whole sum must be added up and sent to the device. In a long step that
// takes longer than a few more uploads.
static double sum_seconds(const CallState& t, const Tier& owner) {
    constexpr double kCrossings = 3;  // what it costs, in trips over the bus
    if (t.chain.tiers.back().has_sum) return 0;
    return kCrossings * double(bytes_of(t.call.y).size()) * owner.bus[t.call.short_spans].done.seconds;
}

void place_tasks(const CallState& t) {
    Chain& chain = t.chain;
    Loads loads;
    std::erase_if(chain.ready, [&](const ExpertTask& task) {
        Tier* holder = holder_of(chain, t.layer, id_of(t, task));
        for (Tier* earlier = chain.tiers.data(); holder && earlier < holder; earlier++)
            if (is_available(*earlier)) has_kernels(t, *earlier, task);  // to count the fallback
        if (holder)
            holder->tasks.push_back({task.expert, task.first, task.count,
                                     holder->layers[t.layer].slot_of[id_of(t, task)], false});
        else
            loads.cpu_seconds += chain.cpu_cost[t.call.short_spans].seconds *
                                 cpu_units(expert_bytes(*task.expert), task.count);
        return holder != nullptr;
    });
    for (Tier& tier : chain.tiers) {
        loads.bus_seconds = t.call.short_spans ? 0 : std::max(0.0, tier.bus_free_seconds - now_seconds());
        if (tier.device == t.call.owner) loads.cpu_seconds += sum_seconds(t, tier);
        if (!is_available(tier)) continue;
        std::erase_if(chain.ready, [&](ExpertTask task) {
            if (!is_cpu(tier) && !offer(t, tier, task, loads)) return false;
            tier.tasks.push_back(task);
            return true;
        });
    }
}

}  // namespace spillway
