// A plan's figures for one choice of step and context. plan.cpp makes that choice.
#pragma once

#include <map>

#include "plan/plan.h"

namespace spillway {

struct StepSizes {  // of the largest passes, on each device
    int64_t arena_bytes = 0, host_bytes = 0, op_bytes = 0;
    std::vector<int64_t> gpu_bytes;
    int64_t moved_bytes = 0;  // of activations, to and from the GPUs
};

struct Sizer {
    const Model& model;
    const Machine& machine;
    bool may_hold_experts = true;
    bool cuts_for_ranks = false;  // see pipelines_ranks

    // Of the last plan.
    std::vector<int64_t> usable_bytes = {};  // on each GPU, for its GpuMemory
    StepSizes step = {};
    int64_t spare_ram_bytes = 0;  // beyond the weights' minimum; negative if it does not fit

    std::map<std::vector<int64_t>, StepSizes> known_steps = {};
};

// Fills in all that follows from the settings, `chunk_rows` and `placement.spills`, but for where the weights
// lie.
Status size_plan(Sizer& sizer, Plan& plan);

// For steps of up to so many rows, under the plan's placement.
StepSizes size_steps(Sizer& sizer, const Plan& plan, int64_t rows);

int64_t ram_left_for_weights(const Plan& plan);
// The state's RAM that a short context leaves unused.
int64_t lendable_bytes(const Model& model, const Plan& plan);
int64_t least_weight_bytes(const Plan& plan);

}  // namespace spillway
