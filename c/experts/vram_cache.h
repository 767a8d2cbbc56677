// Which experts a GPU keeps, and when one that it lacks should cross the bus rather than be left to the CPU.
#pragma once

#include "experts/heat.h"

namespace spillway {

// One layer's share of a device's memory.
struct Residency {
    std::vector<uint8_t*> slot_of;  // for each expert, or null
    std::vector<uint8_t*> empty;
    int64_t slots = 0;
};

// An expert that every token uses saves the most for its bytes, so those come first. The routed layers
// share the rest evenly, which keeps the device and the CPU both busy in each.
std::vector<Residency> divide_slots(std::span<const ExpertLayer> layers, std::span<uint8_t> memory);

// The coldest resident expert that has no `uses`, if those are given; or -1.
int64_t coldest_resident(const Residency& residency, const ExpertLayer& layer, std::span<const int32_t> uses);
void vacate(Residency& residency, int64_t id);

// Seconds for each unit of some work, learnt from jobs as they run.
struct CostEstimate {
    double seconds;
    int64_t samples = 0;
};

void learn(CostEstimate& cost, double seconds, double units);

// The CPU's unit: a byte of an expert, multiplied by one token. Reading it costs as much as a few more
// tokens.
constexpr double cpu_units(int64_t bytes, int64_t tokens) { return double(bytes) * double(tokens + 4); }

constexpr CostEstimate kFirstCpuCost = {1 / cpu_units(50'000'000'000, 1)};
// That of a fast CPU, for one that seemed too slow would be given no work, and so never be measured.
constexpr CostEstimate kFirstLongCpuCost = {1.5e-12};

struct BusCost {                         // for a byte of an expert that a GPU lacks
    CostEstimate done = {1 / 25e9};      // until it has been uploaded and used
    CostEstimate feeding = {1 / 200e9};  // of that, the time that the CPU loses
};

// The time that is given out so far in a round of jobs. The CPU starts with all that no GPU holds.
struct Loads {
    double cpu_seconds = 0, bus_seconds = 0;
};

// The loads if an expert went from the CPU to the bus.
Loads with_upload(const Loads& loads, const CostEstimate& cpu, const BusCost& bus, int64_t bytes,
                  int64_t tokens);
inline double longest(const Loads& loads) { return std::max(loads.cpu_seconds, loads.bus_seconds); }

// The CPU's time that later tokens should save if the GPU keeps an expert that is so much hotter than the one
// it replaces.
double keeping_gain_seconds(const CostEstimate& cpu, int64_t bytes, float more_heat);

}  // namespace spillway
