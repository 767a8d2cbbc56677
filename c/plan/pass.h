// A recorded pass, cut into stages for the devices. Every buffer has an offset in the workspace of each
// device that uses it, and is moved through the host when the next op that needs it runs elsewhere.
//
// The parts of a pass take turns wherever the expert service is waited for. So a long step goes layer by
// layer, with all its chunks in one call of each layer's experts, and in a short step one group's attention
// runs while the host has the other's experts. Where nothing is waited for, each part runs to its end, and
// GPUs work on successive chunks at once.
#pragma once

#include "plan/placement.h"
#include "plan/recording.h"

namespace spillway {

struct Move {
    int64_t host_offset, device_offset, bytes;
};

struct Stretch {  // of a stage's ops
    size_t first_op, ops;
    int64_t batch;
    double progress;  // the share of the pass that comes before it
};

struct Stage {
    int device;                // a GPU, or kOnHost
    bool is_call;              // its one op is for the expert service
    std::vector<Op> ops = {};  // their pointers to activations are offsets in the workspace
    std::vector<Stretch> stretches = {};
    std::vector<Move> sends = {}, fetches = {};  // before and after
};

// One device's, in the order in which they lie. Those from x on are a CallMemory.
struct WorkspaceSizes {
    int64_t arena = 0;  // it begins with the results, at the same offsets on every device
    int64_t scratch = 0;
    int64_t x = 0, y = 0, outputs = 0, tables = 0, partial = 0, job = 0;
    int64_t ahead = 0;         // only a wish, and not part of the total
    int64_t job_in_arena = 0;  // in place of `job`: the arena's last bytes
};

int64_t total_bytes(const WorkspaceSizes& sizes);

struct PassPlan {
    std::vector<Stage> stages;
    WorkspaceSizes host;
    std::vector<WorkspaceSizes> gpus;
    std::vector<int64_t> result_offsets;  // by buffer
    int64_t result_bytes = 0;
    Tensor logits = {}, confidence = {};  // references
    std::vector<int64_t> resident_pairs;  // that each GPU's own ops compute
    int64_t ops = 0;
};

// The activations that its stages send and fetch.
int64_t moved_bytes(const PassPlan& pass);

inline WorkspaceSizes& sizes_on(PassPlan& pass, int device) {
    return device == kOnHost ? pass.host : pass.gpus[device];
}

// The rows of the parts before this batch, or of all; given a layer, only of those that run it.
constexpr int64_t kAllBatches = INT64_MAX;
int64_t rows_before(const PassShape& shape, int64_t batch = kAllBatches, int64_t layer = -1);
inline bool has_parts(const PassShape& shape) { return rows_before(shape) > shape.batches[0].rows; }

// Where an op runs, unless it is for the expert service.
int device_of_op(const Placement& placement, const Op& op, int64_t layer);

// For jobs of so many rows on that GPU.
JobLimits job_limits(const Placement& placement, int gpu, int64_t rows);

struct PassInputs {
    const Network& network;
    const Profile& profile;
    const Machine& machine;
    const Placement& placement;
    bool exact;
};

PassPlan plan_pass(const PassInputs& inputs, const PassShape& shape);

// buffers.cpp: replaces the stages' references by offsets, and adds their moves. `times` has the place of
// each recorded op among the stages' ops.
void place_buffers(const Recording& recording, std::span<const int64_t> times, const PassShape& shape,
                   const Placement& placement, PassPlan& pass);

inline bool spills(const Placement& placement, const PassShape& shape) {
    return placement.spills && !shape.is_short && has_parts(shape);
}

}  // namespace spillway
