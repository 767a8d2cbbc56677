// The expert kernels. A job is four launches: stage, gate and up with the activation, down, and sum.
#pragma once

#include "backend/gpu/shim.h"
#include "device/job.h"

namespace spillway {

// Rows of a matmul's input in device memory, both as they are and rounded to int8. Padding is zero.
struct Inputs {
    float* values;   // [rows, stride]
    int8_t* codes;   // [rows, stride]
    float* steps;    // [rows, stride / 32]
    int64_t stride;  // a multiple of 32
};

// One expert and up to kMaxTileTokens of its tokens. The job's pairs are numbered tile after tile.
struct Tile {
    const uint8_t* slot;
    int32_t first, count;
    int32_t finished_blocks;  // of gate_up
};

constexpr int kMaxTileTokens = 8;

// Reads pinned host memory directly, which is quicker than a copy and a launch.
struct StageArguments {
    const float* x;  // [rows, cols]
    int64_t rows, cols;
    Inputs inputs;
    const uint4* tables;  // copied as they are
    uint4* device_tables;
    int64_t table_words;
};

// The matrices' pointers are offsets within a slot.
struct GateUpArguments {
    Tile* tiles;
    const int32_t* token_of;  // for each numbered pair, its row of x
    Weight gate, up;
    Activation activation;
    Inputs x, hidden;
};

// y[pair] = x[pair] w^T
struct DownArguments {
    Tile* tiles;
    Weight w;
    Inputs x;
    float* y;                // [pairs, w.rows]
    int32_t awaited_blocks;  // of gate_up, for each tile
};

// Writes pinned host memory directly, then sets *fence to `fence_value`.
struct SumArguments {
    const float* outputs;      // [pairs, cols]
    const int32_t* number_of;  // [rows, top_k]: a row of `outputs`, or -1 if the pair is not in the job
    const float* weights;      // [rows, top_k]
    int64_t rows, cols, top_k;
    float* sum;  // [rows, cols]
    unsigned* finished_blocks;
    volatile uint32_t* fence;
    uint32_t fence_value;
};

// Only reads, to measure how fast that can go.
struct ReadArguments {
    uint8_t* memory;  // no byte is zero
    int64_t bytes;
};

struct TileRun {
    int64_t tiles;
    int32_t largest_count;
    bool exact;
};

// Fails if this build has no code for the current device.
GPU(Error_t) probe_kernels(Queue* queue);

GPU(Error_t) launch_read(const Queue& queue, const ReadArguments& arguments);

// A pair's sums do not depend on its tile or on the other pairs.
GPU(Error_t) launch_stage(const Queue& queue, const StageArguments& arguments);
GPU(Error_t) launch_gate_up(const Queue& queue, const GateUpArguments& arguments, const TileRun& run);
GPU(Error_t) launch_down(const Queue& queue, const DownArguments& arguments, const TileRun& run);
GPU(Error_t) launch_sum(const Queue& queue, const SumArguments& arguments);

}  // namespace spillway
