// What one block has to do of some Gemm, and where its results go.
#ifndef SPILLWAY_KERNELS_BLOCK_TILE_H
#define SPILLWAY_KERNELS_BLOCK_TILE_H

#include "backend/gpu/kernels/gemm.h"
#include "backend/gpu/kernels/stage.h"

DEVICE_CODE_BEGIN

struct Planes {  // the addresses of a matrix, as numbers
    int64_t codes, scales;
};

struct BlockTile {
    int matrix, first_row;
    int first, count;  // of the tile's tokens, or of its pairs' numbers
    Planes own, up;    // its matrix, and if that is gated, the second
};

DEVICE Planes planes_of(IN(Gemm) p, int matrix, int64_t slot) {
    const Planes planes = {int64_t(uint64_t(p.matrices[matrix].first.codes)) + slot,
                           int64_t(uint64_t(p.matrices[matrix].first.scales)) + slot};
    return planes;
}

// NOLINTBEGIN(performance-no-int-to-ptr): GLSL keeps an address as a number
DEVICE Planes listed_planes(IN(Gemm) p, Planes places) {
    Longs list = Longs(p.lists_experts ? uint64_t(places.codes) : 0ul);
    const Planes planes = {AT_OR(Longs, list, 0, 0l), AT_OR(Longs, list, 1, 0l)};
    return planes;
}

DEVICE WeightRow first_row_of(Planes planes) {
    WeightRow first = {Address(uint64_t(planes.codes)), Address(uint64_t(planes.scales))};
    return first;
}
// NOLINTEND(performance-no-int-to-ptr)

DEVICE BlockTile locate(IN(Gemm) p) {
    const int block = block_x() >> p.tile_group_bits;
    const int index = block_y() << p.tile_group_bits | (block_x() & ((1 << p.tile_group_bits) - 1));
    int matrix = 0;
    while (matrix + 1 < p.matrix_count && block >= p.matrices[matrix + 1].first_block) matrix++;
    BlockTile s = {matrix, (block - p.matrices[matrix].first_block) * p.block_rows, 0, 0, {0l, 0l}, {0l, 0l}};
    if (index >= p.tiles) return s;
    int64_t slot = 0l;
    if (IS_SET(p.experts.tiles)) {
        Tile tile;  // glslang 12 miscompiles ?: between structs in memory
        if (p.experts.are_carried)
            tile = p.experts.carried[index];
        else
            tile = AT(p.experts.tiles, index);
        s.first = tile.first;
        s.count = tile.count;
        slot = tile.slot;
    } else if (IS_SET(p.experts.ids)) {
        const int id = AT(p.experts.ids, index);
        s.first = index;
        s.count = id >= 0 ? 1 : 0;
        slot = SLOT_IN(p.experts.banks, max(id, 0));
    } else {
        s.first = index * p.tile_tokens;
        s.count = min(p.tile_tokens, p.tokens - s.first);
    }
    s.own = planes_of(p, matrix, slot);
    s.up = planes_of(p, p.gated ? 1 : matrix, slot);
    if (p.lists_experts && s.count > 0) {  // a tile that is not used has no slot
        s.own = listed_planes(p, s.own);
        s.up = listed_planes(p, s.up);
    }
    return s;
}

// Past the end, these give the last one again.
DEVICE int input_index(IN(Gemm) p, BlockTile s, int token) {
    const int number = s.first + min(token, s.count - 1);
    const int sharers = p.experts.pairs_per_input;
    return AT_OR(Ints, p.experts.token_of, number, sharers > 1 ? int(uint(number) / uint(sharers)) : number);
}

DEVICE Address input_row(IN(Gemm) p, BlockTile s, int token) {
    return row_of(p.x, input_index(p, s, token)) + block_z() * p.x_head_bytes;
}

DEVICE WeightRow shaped_row(IN(Gemm) p, WeightShape shape, BlockTile s, bool is_up, int row) {
    const int matrix = is_up ? 1 : s.matrix;
    const Planes planes = {is_up ? s.up.codes : s.own.codes, is_up ? s.up.scales : s.own.scales};
    return weight_row(shape, first_row_of(planes), p.matrices[matrix].phase,
                      block_z() * p.head_rows + min(row, p.matrices[matrix].rows - 1));
}

DEVICE WeightRow weight_row(IN(Gemm) p, BlockTile s, bool is_up, int row) {
    return shaped_row(p, p.shape, s, is_up, row);
}

DEVICE Floats result_row(IN(Gemm) p, BlockTile s, int token) {
    return Floats(row_of(p.matrices[s.matrix].y, s.first + token) + block_z() * p.y_head_bytes);
}

DEVICE void store_result(IN(Gemm) p, BlockTile s, int token, int row, float value) {
    const int rows = p.matrices[s.matrix].rows;
    if (token >= s.count || row >= rows) return;
    if (s.matrix == 0) {
        if (p.is_silu) value *= sigmoid(value);
        store_staged(p.staged, s.first + token, block_z() * rows + row, value);
    }
    if (IS_SET(p.matrices[s.matrix].y.data)) AT(result_row(p, s, token), row) = value;
}

DEVICE_CODE_END
#endif
