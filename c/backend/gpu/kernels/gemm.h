// Gemm of tokens with weights. One description serves projections, per-head matrices and experts, and every
// kernel that runs them. A block takes a tile of tokens and some rows of one matrix.
#ifndef SPILLWAY_KERNELS_GEMM_H
#define SPILLWAY_KERNELS_GEMM_H

#include "backend/gpu/kernels/operands.h"
#include "backend/gpu/kernels/staging.h"

NAMESPACE_BEGIN

CONST int kMostMatrices = 8, kMostBanks = 16, kMostCarriedTiles = 16;
CONST int kGemmTileRows = 128, kQuantSplits = 16, kRowSumThreads = 128;

struct Matrix {
    WeightRow first;  // for experts, offsets within a slot
    Rows y;
    int rows, phase;
    int first_block;
    float tensor_scale;  // as in Weight
};

// One expert and a run of its pairs. Pairs are numbered tile after tile.
struct Tile {
    int64_t slot;
    int first, count;
};

POINTER(Tiles, Tile, 8);

struct GpuBanks {  // as ExpertBanks
    int64_t starts[kMostBanks];
    int64_t slot_bytes;
    int bits;
};

struct ExpertTiles {
    Tiles tiles;
    Ints token_of;        // the row of x for each number
    int pairs_per_input;  // without that, so many numbers share a row; 0 counts as 1
    Flag are_fresh;       // the previous level wrote these tables, so a kernel must wait before it reads them
    // With a single token, pair i is tile i and needs no table.
    Ints ids;
    GpuBanks banks;
    // A single token's job repeats its tiles here, where they can be read before that level ends.
    Flag are_carried;
    Tile carried[kMostCarriedTiles];
};

// y = x w^T for each matrix, or if `gated`, y = act(x w[0]^T, x w[1]^T).
ARGUMENTS(Gemm) {
    LaunchOrder order;
    WeightShape shape;
    int terms;  // staged rows are this many BF16 rows that add up to the input
    int tokens;
    Flag lists_experts;  // as in ExpertBanks. Placed here so that no further cache line of arguments is read
    Rows x;

    int heads, head_rows;  // each head has its own rows of the weights, and its own slices
    int x_head_bytes, y_head_bytes;

    // How the grid is divided.
    int tile_tokens, tiles;
    int tile_group_bits;  // neighbouring blocks take the same rows for this many tiles, to share the cache
    int block_rows;
    int splits;      // of a row, among threads or warps
    int chunk_cols;  // of an Arithmetic

    Flag gated;
    Activation activation;
    StagedResults staged;  // of the first matrix, whose y may then be null
    Flag is_silu;          // that matrix's results pass through SiLU. Only for few tokens
    int matrix_count;
    Matrix matrices[kMostMatrices];
    ExpertTiles experts;
    // For quants.
    Halves codebooks;
    WeightShape up_shape;  // if gated; `shape` is the gate's
};

// The transposed form of HeadMatmulOp.
ARGUMENTS(TransposedGemm) {
    LaunchOrder order;
    GpuTensor y, x;
    GpuWeight w;
    int heads, head_rows, first_row, rows;
    int splits;  // neighbouring threads that share some columns, and take their rows in turn
};

// The same for a quant. Without x it is an embedding, whose only row is that of the token.
ARGUMENTS(QuantRowSums) {
    LaunchOrder order;
    GpuTensor y, x;
    GpuWeight w;
    Halves codebooks;
    float tensor_scale;
    int heads, head_rows, first_row, rows;
    int splits;
    BatchRows batch;
    float embedding_scale;
};

// Sorts the pairs into tiles by expert. Tiles left over are empty, and an id of -1 is in none.
ARGUMENTS(Grouping) {
    LaunchOrder order;
    Ints ids;
    int pairs, top_k;
    int tile_tokens, tile_count;
    Tiles tiles;
    Ints token_of, number_of;
    GpuBanks banks;
};

// A macro, because GLSL would copy the array to index it in a function.
#define SLOT_IN(banks, id) \
    ((banks).starts[(id) >> (banks).bits] + ((id) & ((1 << (banks).bits) - 1)) * (banks).slot_bytes)

NAMESPACE_END
#endif
