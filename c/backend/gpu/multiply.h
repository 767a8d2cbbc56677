// The tasks that make up a matmul or a layer of experts. All addresses here are the device's.
#pragma once

#include "backend/gpu/schedule.h"

namespace spillway {

struct KernelChoice {  // what decides among kernels, beside the op
    int64_t shared_bytes = kLeastSharedBytes;
    TensorCores cores = {};
    FastKernels declined = {};
    Halves codebooks = nullptr;  // of the quants, on the device
};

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
        std::variant<Gemm, Attention, RmsNormRow> arguments;
    };

    Schedule* schedule = nullptr;  // null: only the scratch is measured
    Arena scratch;
    bool many_tokens = false;  // the arithmetic for long spans
    KernelChoice choice = {};
    std::array<Staged, 4> staged = {};
    std::array<Producer, 3> producers = {};
    size_t stagings = 0, offers = 0;
};

// Notes that the schedule's last task has written y, so that a later matmul can have that task stage it too.
void offer_to_stage(Builder& b, const Tensor& y, const decltype(Builder::Producer::arguments)& arguments,
                    const Staging& input_staging = {});

// Has the matmul that wrote y apply SiLU to it, which saves a level. False if it cannot.
bool producer_applies_silu(Builder& b, const Tensor& y);

void add_matmul(Builder& b, const MatmulOp& op);
void add_head_matmul(Builder& b, const HeadMatmulOp& op);
// Its x and its choice of rows are left to be set.
QuantRowSums row_sums_of(const Builder& b, const Tensor& y, const Weight& w);

// A layer's experts are begun, multiplied tile by tile in as many waves as it takes, and summed.
struct ExpertWork {
    Expert expert;  // its pointers are offsets within a slot
    Activation activation;
    Staging input_staging, hidden_staging;
    int tile_tokens;
    Rows x, hidden;
    Tensor float_hidden;  // if the hidden values are staged by a task of their own
    int64_t tokens, pairs;
    Tensor outputs;  // a row for each pair
    bool is_listed;  // as in ExpertBanks
};

// The form in which its first matmul reads x.
int expert_input_form(const Builder& b, const Expert& expert, bool exact);
// How many of an expert's tokens make a tile, if so many experts share so many pairs.
int expert_tile_tokens(const Builder& b, const Expert& expert, bool exact, int64_t pairs, int64_t experts);
// If `outputs` has no data, they are taken from the scratch.
ExpertWork begin_experts(Builder& b, const Tensor& x, const Expert& expert, Activation activation, bool exact,
                         int tile_tokens, Tensor outputs, bool awaits_router = false);

struct TileRun {
    int64_t tiles, largest_count;
    int64_t first_pair, pairs;  // that they number
};

// `tables` is where `tiles` points, for the schedule.
void add_expert_gemms(Builder& b, const ExpertWork& work, const ExpertTiles& tiles, const Access& tables,
                      const TileRun& run);
void add_expert_sum(Builder& b, const SumRow& op, const Access& tables);

// The sum that ends the op, of an output for each pair.
inline SumRow weighted_sum_of(const ExpertsOp& op, const Tensor& outputs, int32_t* damaged_layer) {
    return {.y = on_gpu(op.y),
            .outputs = on_gpu(outputs),
            .weights = const_cast<Floats>(op.weights),
            .top_k = int(op.top_k),
            .ids = const_cast<Ints>(op.ids),
            .damaged_layer = damaged_layer,
            .layer = int(op.layer)};
}

// Begins, multiplies and sums a layer's experts, all of which the GPU has.
void add_experts(Builder& b, const ExpertsOp& op, int32_t* damaged_layer);

// Experts in the CPU's arithmetic, from inputs that have been staged for it.
struct OrderedWork {
    Expert expert;  // its pointers are offsets within a slot
    Activation activation;
    ExpertArithmetic arithmetic;
    StagedResults x, hidden;
    int pairs_per_input;
    int tile_tokens = kOrderedTileTokens;
};

OrderedWork begin_ordered_experts(Builder& b, const Expert& expert, Activation activation,
                                  const ExpertArithmetic& arithmetic, int64_t pairs, int64_t pairs_per_input);
// `outputs` has a row for each number that the tiles name.
void add_ordered_experts(Builder& b, const OrderedWork& work, const Tensor& outputs, Tile* tiles,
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

inline Tensor tensor_of(const GpuTensor& t) { return {t.data, t.rows, t.cols, t.stride}; }

inline Access access_of(const void* begin, int64_t bytes, bool writes) {
    return {reinterpret_cast<uintptr_t>(begin), 1, bytes, bytes, writes, false};
}

}  // namespace spillway
