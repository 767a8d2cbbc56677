// How the routed experts are divided among ranks, and where each rank's then lie.
#pragma once

#include "plan/plan.h"

namespace spillway {

// Of a routed expert's input and output.
int64_t expert_row_bytes(std::span<const ExpertGroup> groups);

// Another rank's buffers for calls.
struct CallSizes {
    int64_t rows, output_rows;
    int64_t bytes;  // of all of them
};

CallSizes size_rank_calls(std::span<const ExpertGroup> groups, int64_t step_rows, int64_t short_rows);

// What rank 0's CPU does for a token while the other ranks work: the shared experts of its own layers.
int64_t overlapped_bytes(const Plan& plan);

// Fills in `ranks` and `token_experts`, given the bytes of routed experts that rank 0 can keep in each tier.
void share_experts(Plan& plan, int64_t vram_bytes, int64_t ram_bytes);

}  // namespace spillway
