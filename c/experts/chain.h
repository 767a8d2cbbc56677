// The chain: each expert goes to a GPU that holds it or should fetch it, and the CPU, which comes last, takes
// what is left. Devices work at once. A job's sum counts only when its fence has succeeded, so whatever a
// device fails at is offered to the next one, with the output as yet untouched.
//
// When experts must come from a drive, a call takes several rounds of jobs, each for those that have
// completed.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "base/monitor.h"
#include "device/device.h"
#include "experts/vram_cache.h"

namespace spillway {

struct Checkpoint;
struct Replay;
struct Streamer;

// y[t] = sum over rank of weights[t, rank] * experts[ids[t, rank]](x[t])
struct ExpertCall {
    Tensor y, x;
    std::span<const Expert> experts;  // of one shape; their address identifies them to the chain
    Activation activation;
    int64_t top_k;
    const int32_t* ids;    // [rows, top_k]
    const float* weights;  // [rows, top_k]
    bool short_spans = false;
    // If a GPU is the layer's device, x is there as well as on the host, and y ends up only there. That GPU's
    // last job is not waited for.
    const Device* owner = nullptr;
    const int32_t* next_ids = nullptr;  // [rows, top_k]: a guess at the next routed layer's; -1 for no guess
};

struct Unshare {
    void operator()(const Device* device) const { std::ignore = device->table->share(device->self(), {}); }
};

struct Loan {  // a slot that a layer has lent to what is uploaded ahead
    uint8_t* slot;
    int64_t lender;
    int64_t layer = -1, id = 0;  // of the expert that it holds
};

struct Tier {
    Device* device;                      // borrowed
    std::vector<Residency> layers = {};  // as in the chain
    std::unique_ptr<const Device, Unshare> sharing = {};
    std::vector<Bytes> shared = {};   // in rising order
    std::array<BusCost, 2> bus = {};  // for long spans and for short ones
    int64_t uploading_jobs = 0;
    int failures = 0;
    bool said_why_it_declines = false;

    // As the device of layers, whose jobs are not waited for.
    bool is_busy = false;         // it may be
    double bus_free_seconds = 0;  // when its uploads should have ended
    int64_t untimed_bytes = 0;    // that its last job uploaded
    bool untimed_is_short = false;
    std::vector<Loan> loans = {};
    std::vector<ExpertTask> fills = {};

    std::vector<ExpertTask> tasks = {};  // of the job in flight
    Fence fence = 0;
    bool has_sum = false, failed = false;  // in this call
};

// Where the routed experts of short spans lay when they were chosen, in bytes, and where they went.
struct Traffic {
    int64_t vram = 0, ram = 0, drive = 0;
    int64_t prefetched = 0;  // the part of `drive` that was read ahead
    int64_t uploaded = 0, on_cpu = 0;
    double cpu_seconds = 0;
};

struct ExpertCounts {
    std::array<int64_t, kBackends> pairs = {};  // (token, expert) pairs that each backend computed
    int64_t fallbacks = 0;  // pairs that a device was absent for, had no kernel for, or failed at
    int64_t chosen_bytes = 0, uploaded_bytes = 0;  // chosen: of routed experts, once for each call
    Traffic traffic;
};

struct Chain {
    bool exact = false;
    // 0: the measured costs decide what is uploaded and kept. Otherwise an expert that finds no empty slot is
    // uploaded for one use if it has this many tokens.
    int64_t upload_tokens = 0;
    int64_t max_resident_bytes = INT64_MAX;  // on each device
    bool short_handed = false;  // a device is missing, so all that the CPU computes counts as a fallback
    Monitor monitor;
    const Device* owner =
        nullptr;                   // of some layers; the chain neither leaves it out nor reports its failures
    Pool* pool = nullptr;          // borrowed; needed once memory is shared
    Streamer* streamer = nullptr;  // borrowed; null while the weights are mapped
    Replay* replay = nullptr;      // borrowed; if set, it chooses in the routers' place
    bool learns_costs = true;
    std::array<CostEstimate, 2> cpu_cost = {kFirstLongCpuCost,
                                            kFirstCpuCost};  // for long spans and for short ones
    std::vector<Tier> tiers;
    ExpertCounts counts;

    JobLimits limits;
    std::vector<ExpertLayer> layers;
    std::unordered_map<const Expert*, int64_t> layer_of;

    // Of the call in progress.
    std::vector<int32_t> pairs, uses, next_uses, next_order;
    std::vector<ExpertTask> waiting, ready;
};

// Planning: declare the largest call of every layer, then reserve once. A GPU that cannot reserve its
// workspace is left out, with a notice. `devices` ends with the CPU.
void chain_declare(Chain& chain, const ExpertCall& call);
// The part of that which sizes the devices' workspaces.
void widen_limits(JobLimits& limits, const ExpertCall& call);
Status chain_reserve(Chain& chain, std::span<Device> devices);
// Lets the GPUs read this memory directly, for as long as the chain lasts.
void chain_share(Chain& chain, Bytes memory);
// The same for the routed experts in the checkpoint's mappings, which then cannot leave the RAM.
void chain_share_files(Chain& chain, const Checkpoint& checkpoint);
// After a file has changed, the pages that were shared are no longer its own.
void chain_unshare(Chain& chain);

Status chain_run(Chain& chain, const ExpertCall& call);
// Starts to read the first routed layer's experts, from the `next_ids` of a call without any of its own.
Status chain_prefetch(Chain& chain, const ExpertCall& call);
// Empties the GPUs' slots, after a step whose weights could not be trusted.
void chain_forget(Chain& chain);

// What the chain's own files share.

struct CallState {  // a call in progress
    Chain& chain;
    ExpertCall call;
    int64_t layer;
    bool y_is_set = false;  // on the host
};

constexpr int kMaxFailures = 3;  // in a row; then the device is dropped

inline bool is_cpu(const Tier& tier) { return tier.device->backend == Backend::cpu; }
// Whether a GPU can run the expert among those of a layer that begins with `first`.
inline bool takes_expert(const Device& gpu, const Expert& expert, const Expert& first) {
    return same_formats(expert, first) && gpu.table->accepts(gpu.self(), expert);
}
inline bool is_available(const Tier& tier) { return !tier.failed && tier.failures < kMaxFailures; }
inline int32_t id_of(const CallState& t, const ExpertTask& task) {
    return t.call.ids[t.chain.pairs[task.first]];
}
inline bool is_counted(const CallState& t) { return t.call.short_spans && t.call.experts.size() > 1; }

int64_t next_routed_layer(const CallState& t);  // or -1
void note_uploads(Tier& owner, bool short_spans, int64_t bytes);

// sharing.cpp
bool is_shared(const Tier& tier, const Expert& expert);

// ahead.cpp
void upload_ahead(const CallState& t, Tier& owner, const CostEstimate& cpu);
// Before a call: of what was uploaded ahead it keeps what it uses, and a short one gives the lent slots
// back.
void settle_loans(const CallState& t, Tier& tier);
void return_loans(Tier& tier);

// placement.cpp
// Empties the slot of an expert that no cache will miss, or else returns false.
bool give_up(Chain& chain, Tier& tier, int64_t layer, int64_t id);
// Puts the expert in one of the layer's empty slots.
uint8_t* admit(Chain& chain, Tier& tier, int64_t layer, int64_t id);
Tier* holder_of(Chain& chain, int64_t layer, int32_t id);  // an available GPU that has the expert, or null
void place_tasks(const CallState& t);                      // moves the ready tasks to the tiers

}  // namespace spillway
