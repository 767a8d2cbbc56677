// The tasks that make up a matmul or a layer of experts. All addresses here are the device's.
#pragma once

#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/cpu_order.h"
#include "backend/gpu/schedule.h"

namespace spillway {

struct Builder {
    struct Staged {  // an input that a later matmul may use again
        Tensor x;
        Staging staging;
        int terms;
        Rows rows;
        size_t task;
    };

    struct Producer {  // a task that could stage its results itself
        Tensor y;
        size_t task;
        Staging input_staging;
        std::variant<Gemm, Attention, StagingNormOp> arguments;
    };

    Schedule* schedule = nullptr;  // null: only the scratch is measured
    Arena scratch;
    bool many_tokens = false;  // the arithmetic for long spans
    std::array<Staged, 4> staged = {};
    std::array<Producer, 3> producers = {};
    size_t stagings = 0, offers = 0;
};

// The schedule's last task has written y.
void offer_to_stage(Builder& b, const Tensor& y, const decltype(Builder::Producer::arguments)& arguments,
                    const Staging& input_staging = {});
// The one that wrote just t, if t is still as it wrote it; or null.
Builder::Producer* producer_of(Builder& b, const Tensor& t);

void add_matmul(Builder& b, const MatmulOp& op);
void add_head_matmul(Builder& b, const HeadMatmulOp& op);

// A layer's experts are begun, multiplied tile by tile in as many waves as it takes, and summed.
struct ExpertWork {
    Expert expert;  // its pointers are offsets within a slot
    Activation activation;
    Staging input_staging, hidden_staging;
    int tile_tokens;
    Rows x, hidden;
    int64_t tokens, pairs;
    Tensor outputs;  // a row for each pair
};

bool uses_tensor_cores(const Builder& b, const Expert& expert, bool exact);
// How many of an expert's tokens make a tile, if it usually has that many.
int expert_tile_tokens(const Builder& b, const Expert& expert, bool exact, int64_t usual_tokens);
// If `outputs` has no data, they are taken from the scratch.
ExpertWork begin_experts(Builder& b, const Tensor& x, const Expert& expert, Activation activation, bool exact,
                         int tile_tokens, Tensor outputs, bool awaits_router = false);
// `tables` is where `tiles` points, for the schedule.
void add_expert_gemms(Builder& b, const ExpertWork& work, ExpertTiles tiles, const Access& tables,
                      int64_t tile_count, int64_t largest_count);
void add_expert_sum(Builder& b, const SumOp& op, const Access& tables);

// All of that, for experts that the GPU has.
void add_experts(Builder& b, const ExpertsOp& op, int32_t* damaged_layer);

// Experts in the CPU's arithmetic, from inputs that have been prepared.
struct OrderedWork {
    Expert expert;  // its pointers are offsets within a slot
    Activation activation;
    ExpertArithmetic arithmetic;
    Rows x, hidden;
    int pairs_per_input;
};

Rows take_prepared_rows(Builder& b, int64_t count, int64_t cols);
// `outputs` has a row for each number that the tiles name.
void add_ordered_experts(Builder& b, const OrderedWork& work, const Tensor& outputs, const Tile* tiles,
                         int64_t tile_count, int64_t largest_count);

// Where the pairs' tiles and numbers lie.
struct PairTables {
    Tile* tiles;
    int32_t *token_of, *number_of;
};

inline PairTables take_pair_tables(Arena& arena, int64_t tiles, int64_t pairs) {
    return {take<Tile>(arena, tiles), take<int32_t>(arena, pairs), take<int32_t>(arena, pairs)};
}

inline Access access_of(const Rows& rows, int64_t count, bool writes) {
    return {
        reinterpret_cast<uintptr_t>(rows.data), count, rows.stride_bytes, rows.stride_bytes, writes, true};
}

inline Access access_of(const void* begin, int64_t bytes, bool writes) {
    return {reinterpret_cast<uintptr_t>(begin), 1, bytes, bytes, writes, false};
}

}  // namespace spillway
