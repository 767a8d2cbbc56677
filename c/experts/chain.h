// The chain: each expert is offered to every device in turn, and the CPU, which comes last, takes what is
// left. Devices work at once. A job's sum counts only when its fence has succeeded, so whatever a device
// fails at is offered to the next one, with the output as yet untouched.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "base/monitor.h"
#include "device/device.h"

namespace spillway {

// y[t] = sum over rank of weights[t, rank] * experts[ids[t, rank]](x[t])
struct ExpertCall {
    Tensor y, x;
    std::span<const Expert> experts;  // of one shape; their address identifies them to the chain
    Activation activation;
    int64_t top_k;
    const int32_t* ids;    // [rows, top_k]
    const float* weights;  // [rows, top_k]
    bool short_spans = false;
    // If a GPU is the layer's home, x is there as well as on the host, and y ends up only there. That GPU's
    // job is not waited for.
    const Device* home = nullptr;
};

// One layer's share of a device's memory. An expert takes a free slot when it is first used, and stays.
struct Residency {
    uint8_t* next_slot = nullptr;
    int64_t free_slots = 0;
    std::vector<uint8_t*> slot_of;  // for each expert, or null
    std::vector<bool> loaded;
};

struct Tier {
    Device* device;  // borrowed
    std::unordered_map<const Expert*, Residency> layers = {};
    int failures = 0;
    bool said_why_it_declines = false;

    std::vector<ExpertTask> tasks = {};  // of the job in flight
    Fence fence = 0;
    bool finished_this_call = false;
};

struct ExpertCounts {
    std::array<int64_t, kBackends> pairs = {};  // (token, expert) pairs that each backend computed
    int64_t fallbacks = 0;  // pairs that a device was absent for, had no kernel for, or failed at
};

struct Chain {
    bool exact = false;
    // An expert with this many tokens is uploaded for one use rather than left to the CPU; the measurement
    // is in docs/performance.md.
    int64_t upload_tokens = 16;
    int64_t max_resident_bytes = INT64_MAX;  // on each device
    bool short_handed = false;  // a device is missing, so all that the CPU computes counts as a fallback
    Monitor monitor;
    std::vector<Tier> tiers;
    ExpertCounts counts;

    JobLimits limits;
    std::vector<std::span<const Expert>> layers;
    std::vector<int32_t> pairs;
    std::vector<ExpertTask> pending;
};

// Planning: declare the largest call of every layer, then reserve once. A GPU that cannot reserve its
// workspace is left out, with a notice. `devices` ends with the CPU.
void chain_declare(Chain& chain, const ExpertCall& call);
// The part of that which sizes the devices' workspaces.
void widen_limits(JobLimits& limits, const ExpertCall& call);
Status chain_reserve(Chain& chain, std::span<Device> devices);

Status chain_run(Chain& chain, const ExpertCall& call);

}  // namespace spillway
