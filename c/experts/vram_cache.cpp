#include "experts/vram_cache.h"

#include <algorithm>

namespace spillway {

std::vector<Residency> divide_slots(std::span<const ExpertLayer> layers, std::span<uint8_t> memory) {
    std::vector<Residency> shares(layers.size());
    int64_t routed_left = std::ranges::count_if(layers, is_routed);
    for (const bool routed : {false, true}) {
        for (size_t i = 0; i < layers.size(); i++) {
            if (is_routed(layers[i]) != routed) continue;
            const int64_t experts = std::ssize(layers[i].experts), bytes = slot_bytes(layers[i].experts[0]);
            const int64_t slots =
                std::min(experts, std::ssize(memory) / (routed ? routed_left-- : 1) / bytes);
            shares[i].slot_of.resize(experts);
            shares[i].slots = slots;
            for (int64_t slot = slots; slot-- > 0;) shares[i].empty.push_back(memory.data() + slot * bytes);
            memory = memory.subspan(slots * bytes);
        }
    }
    return shares;
}

int64_t coldest_resident(const Residency& residency, const ExpertLayer& layer,
                         std::span<const int32_t> uses) {
    int64_t coldest = -1;
    for (int64_t id = 0; id < std::ssize(residency.slot_of); id++)
        if (residency.slot_of[id] && (uses.empty() || uses[id] == 0) &&
            (coldest < 0 || layer.heat[id] < layer.heat[coldest]))
            coldest = id;
    return coldest;
}

void vacate(Residency& residency, int64_t id) {
    if (residency.slot_of[id]) residency.empty.push_back(std::exchange(residency.slot_of[id], nullptr));
}

// Page faults and other programs only ever slow a job down. And a way that seems slow is no longer taken, so
// it would never be measured again: a slow sample is therefore believed only a little.
void learn(CostEstimate& cost, double seconds, double units) {
    constexpr double kMostGrowth = 2, kLeastWeight = 0.25;
    const double weight = std::max(kLeastWeight, 1 / double(cost.samples + 1));
    cost.seconds += weight * (std::min(seconds / units, kMostGrowth * cost.seconds) - cost.seconds);
    cost.samples++;
}

Loads with_upload(const Loads& loads, const CostEstimate& cpu, const BusCost& bus, int64_t bytes,
                  int64_t tokens) {
    return {loads.cpu_seconds - cpu.seconds * cpu_units(bytes, tokens) + bus.feeding.seconds * double(bytes),
            loads.bus_seconds + bus.done.seconds * double(bytes)};
}

double keeping_gain_seconds(const CostEstimate& cpu, int64_t bytes, float more_heat) {
    constexpr double kTrust = 0.5;  // the hottest of several is partly just the luckiest
    return kTrust * more_heat * cpu.seconds * cpu_units(bytes, 1);
}

}  // namespace spillway
