// Experts in the CPU's arithmetic, which device/arithmetic.h defines: a thread plays one lane of the CPU's
// vector. These kernels are for experts with few rows, which the CPU may as well be given.
#pragma once

#include "backend/gpu/kernels/gemm.h"

namespace spillway {

// A row of inputs is prepared as floats, or as int8 values that are followed by a float step for each group.
// Either fits the bytes of the floats.
struct Preparation {
    LaunchOrder order;
    Rows y;
    Tensor x;
    const int32_t* token_of;  // y[i] is made from this row of x
    Arithmetic arithmetic;
};

Launch prepare_rows(const Preparation& preparation, int64_t rows);

constexpr int kOrderedTileTokens = 4;

// For each tile, y = x w^T as floats, or if `up` has rows, y = act(x w^T, x up^T), prepared for the next
// matmul. Row i of y comes from row i / pairs_per_input of x.
struct OrderedGemm {
    LaunchOrder order;
    Weight w, up;  // offsets within a slot
    Arithmetic arithmetic, next_arithmetic;
    Activation activation;
    Rows x, y;
    int pairs_per_input;
    const Tile* tiles;
};

Launch ordered_gemm(const OrderedGemm& gemm, int64_t tiles, int64_t largest_count);

// The GPU's two sides of a Mailbox. The first also prepares x, and gives each pair a tile, which is empty
// unless the GPU has the expert.
struct Posting {
    LaunchOrder order;
    Mailbox mailbox;
    Tensor x;
    const int32_t *ids, *next_ids;
    int top_k;
    Rows prepared;
    Tile* tiles;
    Signal signal;
};

Launch post_to_host(const Posting& posting);

// The second waits for the answer if the host has any pairs, and then copies their rows into mailbox.outputs.
// Each pair gets a tile again, and if its expert has been uploaded, a row of `prepared`.
struct Collecting {
    LaunchOrder order;
    Mailbox mailbox;
    Tensor x;
    int top_k;
    Rows prepared;
    Tile* tiles;
};

Launch await_host(const Collecting& collecting);
Launch collect_from_host(const Collecting& collecting);

}  // namespace spillway
