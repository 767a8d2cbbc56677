// What one block has to do of some Gemm, and where its results go.
#pragma once

#include "backend/gpu/kernels/gemm.h"
#include "backend/gpu/kernels/warp.h"
#include "format/encode.h"

namespace spillway {

struct BlockTile {
    int matrix, first_row;
    int first, count;  // of the tile's tokens, or of its pairs' numbers
    uintptr_t slot;    // 0 unless it is an expert's
};

DEVICE BlockTile locate(const Gemm& p) {
    const int block = int(blockIdx.x >> p.tile_group_bits);
    const int tile = int(blockIdx.y << p.tile_group_bits | (blockIdx.x & ((1 << p.tile_group_bits) - 1)));
    BlockTile s = {};
    while (s.matrix + 1 < p.matrix_count && block >= p.matrices[s.matrix + 1].first_block) s.matrix++;
    s.first_row = (block - p.matrices[s.matrix].first_block) * p.block_rows;
    if (tile >= p.tiles) return s;
    const ExpertTiles& e = p.experts;
    if (e.tiles) {
        const Tile t = e.are_carried ? e.carried[tile] : e.tiles[tile];
        s.first = t.first;
        s.count = t.count;
        s.slot = reinterpret_cast<uintptr_t>(t.slot);
    } else if (e.ids) {
        const int id = e.ids[tile];
        s.first = tile;
        s.count = id >= 0;
        s.slot = reinterpret_cast<uintptr_t>(e.slots + id * e.slot_bytes);
    } else {
        s.first = tile * p.tile_tokens;
        s.count = min(p.tile_tokens, p.tokens - s.first);
    }
    return s;
}

// Past the end, these give the last one again.
DEVICE const uint8_t* input_row(const Gemm& p, const BlockTile& s, int token) {
    const int number = s.first + min(token, s.count - 1);
    const int row = p.experts.token_of                                    ? p.experts.token_of[number]
                    : (p.experts.ids || p.experts.are_carried) && p.gated ? 0
                                                                          : number;
    return p.x.data + row * p.x.stride_bytes + blockIdx.z * p.x_head_bytes;
}

struct WeightRow {
    const uint8_t *codes, *scales;
};

DEVICE WeightRow weight_row(const Gemm& p, const BlockTile& s, Format format, bool up, int row) {
    const Matrix& m = p.matrices[up ? 1 : s.matrix];
    const int64_t at = int(blockIdx.z) * p.head_rows + min(row, m.rows - 1);
    return {m.codes + s.slot + at * int(code_bytes(format, p.cols)),
            m.scales + s.slot + scale_row(format, m.phase, at) * int(scale_bytes(format, p.cols))};
}

DEVICE uint8_t* result_row(const Gemm& p, const BlockTile& s, int token) {
    const Rows& y = p.matrices[s.matrix].y;
    return y.data + (s.first + token) * y.stride_bytes + blockIdx.z * p.y_head_bytes;
}

DEVICE void store_staged(const StagedResults& to, int token, int col, float value) {
    if (!to.rows.data) return;
    auto* row = reinterpret_cast<uint16_t*>(to.rows.data + token * to.rows.stride_bytes);
    row[staged_column(to.staging, col)] = uint16_t(bf16_pair(value * staged_growth(to.staging), 0));
}

DEVICE void store_result(const Gemm& p, const BlockTile& s, int token, int row, float value) {
    const Matrix& m = p.matrices[s.matrix];
    if (token >= s.count || row >= m.rows) return;
    store_staged(p.staged, s.first + token, blockIdx.z * m.rows + row, value);
    if (m.y.data) reinterpret_cast<float*>(result_row(p, s, token))[row] = value;
}

}  // namespace spillway
