// The expert service computes the experts that are not permanently in VRAM, wherever their weights lie.
//
// Caches, drives and clocks vary from run to run, and must not change an answer. So they decide only between
// the CPU and a GPU that matches the CPU's arithmetic. Any other work goes to a GPU by a fixed rule, and the
// GPU uploads the expert if it must. assign.cpp has both rules. Other ranks match the CPU's arithmetic too,
// and take their shares of what is left to the CPU; see remote.cpp.
#pragma once

#include <array>
#include <unordered_map>

#include "base/monitor.h"
#include "cluster/cluster.h"
#include "device/device.h"
#include "experts/group.h"
#include "experts/remote_call.h"
#include "experts/vram_cache.h"

namespace spillway {

struct Checkpoint;
struct Replay;
struct Streamer;

// A device's share of a pass's workspace, for the calls in that pass.
struct CallMemory {
    Bytes x, y;     // the host's copy of a GPU's x; and both, for a call that joins several chunks
    Bytes outputs;  // a row for each pair that has one
    Bytes tables;   // a GPU's copy of the pairs' rows and weights
    Bytes partial;  // where a GPU gets another's sum
    Bytes job;      // DeviceTable::job_bytes
    Bytes ahead;    // slots: in a long pass for the next layer's experts, in a short one for posted ones
};

struct Unpin {
    void operator()(const Device* device) const {
        std::vector<Bytes> none;
        std::ignore = device->table->pin(device->self(), {}, &none);
    }
};

struct ExpertGpu {
    const Device* device = nullptr;  // borrowed; null if it is not used
    bool holds_layers = false;       // if so, the runtime handles its failures, and it is never dropped here
    VramCache cache;
    std::vector<const uint8_t*> own_tables;  // backs VramLayer::published if no kernel reads that
    CallMemory memory;
    std::unique_ptr<const Device, Unpin> pinning;
    std::vector<Bytes> pinned;                // in rising order
    double peak_bus_rate = 0;                 // bytes a second, once it has been needed
    double bus_rate = 0;                      // of experts, while the CPU is reading others
    double bus_busy_until = 0;                // about when its fills will have ended
    volatile uint32_t* unanswered = nullptr;  // the flag of a mailbox whose experts may still be crossing
    int64_t fills_since_crossing = 0;
    int failures = 0;   // in a row
    int64_t pairs = 0;  // that it has computed

    bool has_open_jobs = false;  // which may still be reading experts in RAM
    int64_t ahead_group = -1;
    std::vector<uint8_t*> ahead_slot_of;

    // In the call that is being finished.
    std::vector<ExpertTask> summed, separate;  // this round's tasks
    bool has_sum = false;
    const float* sum = nullptr;
};

// Where the routed experts of short spans lay when they were chosen, in bytes, and where they went.
struct Traffic {
    int64_t vram = 0, ram = 0, drive = 0;
    int64_t prefetched = 0;  // the part of `drive` that was read ahead
    int64_t uploaded = 0, on_cpu = 0;
    int64_t shared_with_bus = 0;  // the part of `uploaded` that spared the CPU its work
    double cpu_seconds = 0;
};

struct ExpertCounts {
    std::array<int64_t, kBackends> pairs = {};  // (token, expert) pairs that each backend computed
    int64_t fallbacks = 0;  // pairs that a device was absent for, had no kernel for, or failed at
    int64_t chosen_bytes = 0, uploaded_bytes = 0;  // chosen: of routed experts, once for each call
    Traffic traffic;
    double split_seconds = 0;  // the expected time of long calls that the CPU and the bus shared
};

// y[t] = sum over rank of weights[t, rank] * experts[ids[t, rank]](x[t])
struct ExpertCall {
    Tensor y, x;
    std::span<const Expert> experts;
    Activation activation;
    int64_t top_k;
    const int32_t* ids;    // [rows, top_k], on the host; null for an MLP. -1 is another rank's business
    const float* weights;  // likewise
    bool short_spans = false;
    const int32_t* next_ids = nullptr;        // a guess at the next routed layer's; -1 for no guess
    int device = kOnHost;                     // where x and y lie: the host, or the group's owner
    std::span<const int32_t> span_rows = {};  // as in a Batch
};

struct Assignment {  // of one chosen expert
    ExpertTask task;
    int32_t id;
    int device = kOnHost;
    bool is_summed = false;  // a GPU adds it to its sum; otherwise each pair's output has a row of its own
    bool is_ready = false, is_done = false;
    int rank = kLocal;  // if it is another rank, is_done is set once it is assigned
};

inline bool needs_ram(const Assignment& a) { return a.device == kOnHost || !a.task.slot || a.task.upload; }

struct OpenCall {  // between its beginning and its end
    ExpertCall call = {};
    int64_t group = 0;
    std::vector<int32_t> uses;            // for each expert
    std::vector<int32_t> pairs;           // grouped by expert
    std::vector<Assignment> assignments;  // by rising id
    std::vector<int32_t> row_of;          // for each pair, its row of the outputs, or -1
    std::vector<float> ones;              // an MLP's weights
    Expert leased = {};                   // an MLP, where the trunk has it
    Tensor host_x = {}, outputs = {};
    int64_t cpu_rows = 0, gpu_rows = 0;  // the next of each; the GPU's follow all the CPU's
    std::vector<ExpertTask> cpu_tasks;   // of this round
    // If not 0, the CPU's rounds have at most so many pairs and are kept short, so that messages move between
    // them.
    int64_t slice_rows = 0;

    // For other ranks.
    bool is_early = false;              // it is open before all its rows are ready
    int64_t ready_rows = 0;             // that may be sent
    std::vector<int64_t> offered_rows;  // by rank: those that it has had
    std::vector<int32_t> rank_of;       // by expert, for this call
};

struct RemoteCall {  // what another rank was last sent of the open call
    int64_t owed_pairs = 0;
    double start_seconds = 0;
    int64_t out_bytes = 0, back_bytes = 0;
    bool is_awaited = false;  // rank 0 has run out of work of its own
    PollWait wait = {};

    // What is arriving: a header, or the outputs of these pairs of an expert.
    ReplyHeader header = {};
    std::span<const int32_t> arriving = {};
    uint8_t* to = nullptr;
    int64_t left_bytes = 0;
};

struct ExpertService {
    bool exact = false;
    bool short_handed = false;  // a device is missing, so all that the CPU computes counts as a fallback
    Monitor monitor;
    const Device* cpu = nullptr;  // borrowed, as are the next three
    Pool* pool = nullptr;
    Streamer* streamer = nullptr;  // null while the weights are mapped
    Replay* replay = nullptr;      // if set, it chooses in the routers' place

    std::vector<ExpertGroup> groups;
    std::vector<ExpertLayer> layers;  // the heat of each
    // By group and expert: the GPU that always takes it, or kOnHost.
    std::vector<std::vector<int>> gpu_of;
    std::unordered_map<const Expert*, int64_t> group_of;
    int64_t passing_bytes = 0;  // of the largest expert that can pass through a GPU without a slot

    std::vector<ExpertGpu> gpus;
    CallMemory host_memory;
    double cpu_seconds_per_unit = 0;  // learnt from long steps; see assign.cpp
    double cpu_seconds_per_byte = 0;  // and from short ones
    ExpertCounts counts;
    OpenCall routed, mlp;
    // Of the layer's experts, by the first of a pass's two groups of requests.
    std::vector<int32_t> earlier_uses;

    Cluster* cluster = nullptr;    // borrowed. These are only for a rank 0 that has other ranks
    bool pipelines_ranks = false;  // see begin_early
    std::vector<double> shares;    // by rank, as are the next two
    std::vector<RemoteCall> remote;
    std::vector<std::vector<int32_t>> sent_pairs;  // of its RemoteCall, by expert
    std::vector<int32_t> sent_ids, sent_rows;
};

// ---- setup.cpp

// The service starts without GPUs, but with room for `gpus` of them.
void service_open(ExpertService& service, std::vector<ExpertGroup> groups, const Device& cpu, Pool& pool,
                  int64_t gpus);

// Add GPUs in rising order of `index`. The number of slots in the window decides the GPU's fixed share.
Status service_add_gpu(ExpertService& service, int index, const Device& device, bool holds_layers,
                       const CacheMemory& memory);

// Reports a GPU that could not be added.
void leave_out_gpu(ExpertService& service, const Device& device, const Status& why);

// Pins this memory, so that the GPUs read it directly, for as long as the service lasts.
void service_pin(ExpertService& service, Bytes memory);
// The same for the routed experts in the checkpoint's mappings, which then cannot leave the RAM.
void service_pin_files(ExpertService& service, const Checkpoint& checkpoint);
// After a file has changed, the pages that were pinned are no longer its own.
void service_unpin(ExpertService& service);

// ---- remote.cpp

// Deals each layer's routed experts to the ranks, in proportion to their shares. The caches then keep only
// this rank's.
void service_share(ExpertService& service, std::span<const double> shares, int own_rank);
// The same on rank 0, which from now on sends the others their pairs.
void service_add_ranks(ExpertService& service, Cluster& cluster, std::span<const double> shares);

// ---- residency.cpp

// Moves the window of a GPU's slots, once it has stopped using those that it loses. Those that it gains are
// filled in the background if that costs the CPU nothing.
Status service_set_window(ExpertService& service, int gpu, Offsets window);
// Fills the empty slots with the hottest experts.
Status service_warm(ExpertService& service);
// Empties the slots, after a step whose weights could not be trusted.
void service_forget(ExpertService& service);
// Waits until no GPU reads experts in RAM. No mailbox may be open.
Status await_readers(ExpertService& service);

// ---- service.cpp and mailbox.cpp

// begin_call starts a routed call's reads, and finish_call computes it. run_mlp may come between the two. The
// call's memory must last until it is finished. If y is on a GPU, the work that fills it is then only queued.
Status begin_call(ExpertService& service, const ExpertCall& call);
Status finish_call(ExpertService& service);
Status run_mlp(ExpertService& service, const ExpertCall& call);
// If the service pipelines its ranks, they start on the first `ready_rows` of a long call while the host is
// still computing the others. Between the ops that it runs meanwhile, poll_early_call takes in their outputs.
// begin_call must follow, with the same call.
void begin_early(ExpertService& service, const ExpertCall& call, int64_t ready_rows);
void poll_early_call(ExpertService& service);
// After a failure, between the beginning of a call and its end or within either.
void abandon_call(ExpertService& service);

struct Post {
    DispatchOp op;
    bool is_first, is_last;  // of the groups that come to this layer in one pass
};

// Computes the pairs that a GPU has posted, and answers. If another group's post follows, the answer may come
// only while that is served.
Status serve_mailbox(ExpertService& service, const Post& post, bool other_group_follows);

// Sets a mailbox's `answered`. What the host has written before, the GPU then sees too.
inline void answer(const Device& gpu, volatile uint32_t* answered) {
    __atomic_store_n(answered, 1, __ATOMIC_RELEASE);
    gpu.table->layers->take_answers(gpu.self());
}

// In a long pass, this starts to upload the first routed layer's experts.
Status begin_pass(ExpertService& service, bool is_short);
// Starts to read the first routed layer's experts for a pass of so many rows, which will choose these.
Status prefetch_first_layer(ExpertService& service, const int32_t* ids, int64_t rows, bool short_spans);

}  // namespace spillway
