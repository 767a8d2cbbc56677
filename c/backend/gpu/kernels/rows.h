// The ops that a block can do for one row. Launching a kernel costs more than most of them take, so a run of
// them is one launch: a block for each row and chain, where a chain is ops that depend on each other.
#pragma once

#include "backend/gpu/kernels/gemm.h"

namespace spillway {

// The input of a tensor-core matmul. With several terms, each is what the later ones round away.
struct StageOp {
    Rows y;
    Tensor x;
    Staging staging;
    int terms;
};

struct StagingNormOp {
    RmsNormOp norm;
    StagedResults staged;
};

// The end of ReadStreamsOp, which is slow and not needed soon: C from its logits.
struct BalanceOp {
    Tensor mix;
    int streams, rounds;
    float eps;
};

// A few words, such as a job's tables, which saves a launch. Only for a program of one row.
struct WordsOp {
    uint32_t* to;
    const uint32_t* from;
    int words;
};

// y[t] = start[t] + the sum over rank of weights[t, rank] * outputs[number of the pair - first_number]
struct SumOp {
    Tensor y, outputs;
    const int32_t* number_of;  // -1 leaves a pair out; if null, pairs have their own numbers
    const float* weights;
    int top_k;
    const int32_t* ids = nullptr;  // if not null, an id of -1 is reported
    int32_t* damaged_layer = nullptr;
    int32_t layer = 0;
    int32_t first_number = 0, end_number = INT32_MAX;  // pairs with other numbers are left out
    const float* start = nullptr;                      // null for zeros; it may be y
    int32_t start_stride = 0;
};

using RowOp =
    std::variant<EmbedOp, PickOutputsOp, ScaleOp, GateOp, StagingNormOp, LayerNormOp, CopyHeadTailsOp,
                 MixResidualsOp, ReadStreamsOp, BalanceOp, WriteStreamsOp, RopeOp, AppendOp, RememberOp,
                 PreviousOp, CompressOp, ShortConvOp, RouteOp, StageOp, WordsOp, SumOp>;

// A wide chain whose ops treat their columns alone is split further, with a block for each part.
constexpr int kPartCols = 512;

struct RowProgram {
    static constexpr int kMaxWords = 224, kMaxOps = 24, kMaxVectors = 12;
    struct Entry {
        uint8_t kind, chain;  // the kind is an index of RowOp
        uint8_t first_word;
        uint8_t parts;  // 0: the whole row
    };

    LaunchOrder order;
    const BatchRow* batch = nullptr;
    Signal signal;
    int ops = 0, words = 0, vector_count = 0;
    Entry entries[kMaxOps];
    Vector vectors[kMaxVectors];  // weights to ask for early
    uint64_t code[kMaxWords];
};

// If `aligned`, every row and slice of a row is whole, aligned runs of four floats. That changes no bit.
Launch row_program(const RowProgram& program, int64_t rows, int chains, bool aligned);

}  // namespace spillway
