// The ops that a block can do for one row. Launching a kernel costs more than most of them take, so a run of
// them is one launch: a block for each row and chain, where a chain is ops that depend on each other.
// device/op.h has the contracts of those that have no comment here.
#ifndef SPILLWAY_KERNELS_ROWS_H
#define SPILLWAY_KERNELS_ROWS_H

#include "backend/gpu/kernels/operands.h"
#include "backend/gpu/kernels/staging.h"

NAMESPACE_BEGIN

// clang-format off
ARGUMENTS(EmbedRow) { GpuTensor y; GpuWeight table; float scale; };
ARGUMENTS(PickOutputsRow) { GpuTensor y, x; };
ARGUMENTS(ScaleRow) { GpuTensor y, x; float scale; Flag add; };
ARGUMENTS(LayerNormRow) { GpuTensor y, x; Floats gain, bias; float eps; };
ARGUMENTS(CopyHeadTailsRow) { GpuTensor y, x; int heads, width; };
ARGUMENTS(MixResidualsRow) { GpuTensor y, bank, x; Floats gain, query; float eps; };
ARGUMENTS(WriteStreamsRow) { GpuTensor streams, x, mix; int count; };
ARGUMENTS(SumStreamsRow) { GpuTensor y, streams, weights; int count; };
ARGUMENTS(RopeRow) { GpuTensor x; GpuRotation rotation; Flag backwards; };
ARGUMENTS(AppendRow) { GpuTensor x; GpuCache cache; };
ARGUMENTS(RememberRow) { GpuRecent recent; };
ARGUMENTS(PreviousRow) { GpuTensor y; GpuRecent recent; };
ARGUMENTS(ShortConvRow) { GpuTensor y; GpuRecent x; Floats taps; int tap_count, dilation; };

// The end of a ReadStreamsRow, which is slow and not needed soon: C from its logits. With up to kUsualStreams, a block may
// take several rows.
CONST int kUsualStreams = 4;
ARGUMENTS(BalanceRow) { GpuTensor mix; int count, rounds; float eps; int block_rows; };

// The input of a matmul. With several terms, each is what the later ones round away.
ARGUMENTS(StageRow) { StagedResults y; GpuTensor x; int terms; Ints token_of; /* if not null, the rows of x */ };
// The same in a form that has a unit.
ARGUMENTS(UnitStageRow) { StagedResults y; GpuTensor x; };
// A few words, such as a job's tables, which saves a launch. Only for a program of one row.
ARGUMENTS(WordsRow) { Words to, from; int words; };
// clang-format on

ARGUMENTS(GateRow) {
    GpuTensor y, gate;
    int head_cols;
    int skipped_cols;  // of the gate, before each head's
    Flag is_silu;
};

ARGUMENTS(ReadStreamsRow) {  // it leaves C as logits
    GpuTensor y, streams, mix;
    Floats base, scale;
    int count;
    float eps, norm_eps, post_scale, post_eps;
};

ARGUMENTS(GateStreamsRow) {
    GpuTensor y, streams, keys, value;
    Floats stream_gain, key_gain;
    float eps;
    Flag add;
};

ARGUMENTS(RmsNormRow) {
    GpuTensor y, x;
    Floats gain;
    int width;
    int x_step, gain_step;  // from one run to the next
    float eps;
    StagedResults staged;
};

ARGUMENTS(CompressRow) {
    GpuRecent values, gates;
    Floats position_bias, gain;
    float eps;
    GpuRotation rotation;
    GpuCache cache;
    GpuTensor y;
    Flag is_pooled;
};

ARGUMENTS(RouteRow) {
    Ints ids;
    Floats weights;
    GpuTensor logits;
    Floats bias;
    Longs table;
    Scoring scoring;
    int top_k, groups, kept_groups;
    Flag normalizes;
    float scale;
};

// y[t] = start[t] + the sum over rank of weights[t, rank] * outputs[number of the pair - first_number]
ARGUMENTS(SumRow) {
    GpuTensor y, outputs;
    Ints number_of;  // -1 leaves a pair out; if null, pairs have their own numbers
    Floats weights;  // null for ones
    int top_k;
    int first_number, end_number;  // pairs with other numbers are left out; an end of 0 is none
    GpuTensor start;               // null for zeros; it may be y
    Ints ids;                      // if not null, an id of -1 is reported
    Ints damaged_layer;
    int layer;
};

// The kind, the arguments and the function of each.
#define ROW_OPS(X)                              \
    X(0, EmbedRow, run_embed)                   \
    X(1, PickOutputsRow, run_pick_outputs)      \
    X(2, ScaleRow, run_scale)                   \
    X(3, GateRow, run_gate)                     \
    X(4, RmsNormRow, run_rms_norm)              \
    X(5, LayerNormRow, run_layer_norm)          \
    X(6, CopyHeadTailsRow, run_copy_head_tails) \
    X(7, MixResidualsRow, run_mix_residuals)    \
    X(8, ReadStreamsRow, run_read_streams)      \
    X(9, BalanceRow, run_balance)               \
    X(10, WriteStreamsRow, run_write_streams)   \
    X(11, RopeRow, run_rope)                    \
    X(12, AppendRow, run_append)                \
    X(13, RememberRow, run_remember)            \
    X(14, PreviousRow, run_previous)            \
    X(15, CompressRow, run_compress)            \
    X(16, ShortConvRow, run_short_conv)         \
    X(17, RouteRow, run_route)                  \
    X(18, StageRow, run_stage)                  \
    X(19, WordsRow, run_words)                  \
    X(20, SumRow, run_sum)                      \
    X(21, SumStreamsRow, run_sum_streams)       \
    X(22, GateStreamsRow, run_gate_streams)     \
    X(23, UnitStageRow, run_unit_stage)

// A wide chain whose ops treat their columns alone is split further, with a block for each part.
CONST int kPartCols = 512, kRowThreads = 512, kSmallRowThreads = 256;
CONST int kMostProgramWords = 192, kMostProgramOps = 24, kMostProgramVectors = 12;

struct ProgramEntry {
    int kind, chain, first_word;
    int parts;  // 0: the whole row
};

struct GpuVector {
    Floats data;
    int count;
};

ARGUMENTS(RowProgram) {
    LaunchOrder order;
    uint64_t code[kMostProgramWords];  // the ops' arguments
    BatchRows batch;
    Signal signal;
    int ops, words, vector_count;
    ProgramEntry entries[kMostProgramOps];
    GpuVector vectors[kMostProgramVectors];  // weights to ask for early
};

NAMESPACE_END
#endif
