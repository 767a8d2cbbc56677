// Gemm of tokens with weights. One description serves projections, per-head matrices and experts, and
// three kinds of kernel run it: in floats, or on tensor cores for few tokens or for many.
// A block takes a tile of tokens and some rows of one matrix.
#pragma once

#include "backend/gpu/kernels/launch.h"

namespace spillway {

// Tensor cores get weights in the order in which they are cheapest to unpack, so their inputs are staged as
// BF16 in that order too. Four lanes share a row of weights, each loading 16 bytes: `lane_cols` columns.
struct Staging {
    int lane_cols = 0;       // 0: plain floats
    bool nibbles = false;    // columns i and i + 4 of eight make a pair, rather than neighbours
    bool tiled = false;      // the lanes' pairs alternate, rather than lying lane by lane
    uint8_t few_tokens = 0;  // in a tile, unless tiled

    bool operator==(const Staging&) const = default;
};

// Few tokens meet packed weights that read far too small, and make up most of it. That leaves room up to
// 2^31, or 2^20 for q8 and q4, which read as whole numbers.
constexpr float kStagedGrowth = 0x1p96f;

SHARED_FUNCTION float staged_growth(const Staging& s) {
    return !s.tiled && s.lane_cols > 8 ? kStagedGrowth : 1;
}

SHARED_FUNCTION int staged_column(const Staging& s, int col) {
    const int i = col & (s.lane_cols - 1), step = col & ~(4 * s.lane_cols - 1);
    const int pair = s.nibbles ? i / 8 * 4 + i % 4 : i / 2, half = s.nibbles ? i / 4 % 2 : i % 2;
    const int lane = (col & s.lane_cols ? 1 : 0) + (col & 2 * s.lane_cols ? 2 : 0);
    return step + (s.tiled ? pair * 8 + lane * 2 : lane * s.lane_cols + pair * 2) + half;
}

struct Rows {  // of inputs or results
    uint8_t* data;
    int64_t stride_bytes;
};

// A kernel that makes a matmul's input may stage it too, which saves a level.
struct StagedResults {
    Rows rows = {};  // null for none
    Staging staging;
};

struct Matrix {
    const uint8_t *codes, *scales;  // for experts, offsets within a slot
    Rows y;
    int rows, phase;
    int first_block;
};

// One expert and a run of its pairs. Pairs are numbered tile after tile.
struct Tile {
    const uint8_t* slot;
    int32_t first, count;
};

struct ExpertTiles {
    const Tile* tiles = nullptr;
    const int32_t* token_of = nullptr;  // the row of x for each number; null if that is the number
    // With a single token, pair i is tile i and needs no table.
    const int32_t* ids = nullptr;
    const uint8_t* slots = nullptr;
    int64_t slot_bytes = 0;
    bool are_fresh = false;  // the level before wrote them
    // A single token's job repeats its tiles here, where they can be read before that level ends.
    static constexpr int kMostCarried = 16;
    bool are_carried = false;
    Tile carried[kMostCarried] = {};
};

// y = x w^T for each matrix, or if `gated`, y = act(x w[0]^T, x w[1]^T).
struct Gemm {
    LaunchOrder order;
    Format format;
    int cols;
    int terms = 1;  // staged rows are this many BF16 rows that add up to the input
    Rows x;
    int tokens;
    Matrix matrices[MatmulOp::kMaxMatrices];
    int matrix_count = 0;

    int heads = 1, head_rows = 0;  // each head has its own rows of the weights, and its own slices
    int64_t x_head_bytes = 0, y_head_bytes = 0;

    bool gated = false;
    Activation activation;
    StagedResults staged;  // of the only matrix, whose y may then be null
    ExpertTiles experts;

    // How the grid is divided.
    int tile_tokens = 0, tiles = 0;
    int tile_group_bits =
        0;  // neighbouring blocks take the same rows for this many tiles, to share the cache
    int block_rows = 0, splits = 0;
};

// Sets the matrices' first blocks, once `tile_tokens`, `tiles` and `block_rows` are known.
dim3 divide_grid(Gemm& p);

// A token's sums depend only on the weights' shape and the kind of kernel.
constexpr int kFewTileTokens = 8, kFewestTileTokens = 2;
Launch float_gemm(Gemm p, bool many_tokens);
// Null staging if tensor cores cannot take the matrix.
Staging tensor_staging(const Weight& w, bool many_tokens);
int tensor_tile_tokens(const Staging& staging, int64_t usual_tokens);
Launch tensor_gemv(Gemm p);
Launch tensor_gemm(Gemm p);

// The transposed form of HeadMatmulOp.
Launch transposed_gemm(const HeadMatmulOp& op, bool many_tokens);
bool tensor_cores_can_transpose(const HeadMatmulOp& op);
Launch tensor_transposed_gemm(const HeadMatmulOp& op);

// Sorts the pairs into tiles by expert. Tiles left over are empty, and an id of -1 is in none.
struct Grouping {
    LaunchOrder order;
    const int32_t* ids;
    int pairs, top_k, experts;
    const uint8_t* slots;
    int64_t slot_bytes;
    int tile_tokens, tile_count;
    Tile* tiles;
    int32_t *token_of, *number_of;
};

Launch group_pairs(const Grouping& grouping);

}  // namespace spillway
