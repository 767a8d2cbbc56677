// The quants' decoders for a thread. Only the kernels for quants include this.
#ifndef SPILLWAY_KERNELS_QUANTS_H
#define SPILLWAY_KERNELS_QUANTS_H

#include "backend/gpu/kernels/block_tile.h"
#include "format/quant_list.h"

DEVICE_CODE_BEGIN

struct QuantRow {
    WeightRow planes;  // which begin at a multiple of 16 bytes in the matrix's first row
    Halves codebooks;
    float tensor_scale;
    int alignment;  // of a block
};

struct TwoWords {
    uint at[2];
};

struct FourWords {
    uint at[4];
};

DEVICE QuantRow with_block_bytes(QuantRow row, int bytes) {
    row.alignment = bytes & -bytes;
    return row;
}

DEVICE uint byte_at(QuantRow row, int offset) { return uint(AT(row.planes.codes, offset)); }
DEVICE uint half_at(QuantRow row, int offset) { return uint(AT(Halves(row.planes.codes + offset), 0)); }
DEVICE uint scale_pair_at(QuantRow row, int group) { return uint(AT(Halves(row.planes.scales), group)); }

DEVICE uint word_at(QuantRow row, int offset) {
    if (row.alignment >= 4) return AT(Words(row.planes.codes + offset), 0);
    return half_at(row, offset) | half_at(row, offset + 2) << 16;
}

// Unaligned bytes are cut out of the aligned pairs of words that hold them. Single words would take nearly
// twice as many loads, and those bound a kernel whose threads each read a block of their own.
DEVICE FourWords four_words_at(QuantRow row, int offset) {
    Address p = row.planes.codes + offset;
    FourWords four;
    if (row.alignment >= 16) {
        const uvec4 words = AT(Uvec4s(p), 0);
        UNROLLED (i, 4) four.at[i] = words[i];
        return four;
    }
    const uint skipped = row.alignment >= 8 ? 0u : uint(uint64_t(p)) & 7u;
    const uint skipped_bits = row.alignment >= 4 ? 0u : 8u * (skipped & 3u);
    uint loaded[6];
    UNROLLED (i, 3) {
        const uvec2 pair = AT(Uvec2s(p - skipped), i == 2 && skipped == 0u ? 1 : i);
        loaded[2 * i] = pair.x;
        loaded[2 * i + 1] = pair.y;
    }
    UNROLLED (i, 5) loaded[i] = skipped >= 4u ? loaded[i + 1] : loaded[i];
    UNROLLED (i, 4) four.at[i] = uint((uint64_t(loaded[i + 1]) << 32 | uint64_t(loaded[i])) >> skipped_bits);
    return four;
}

DEVICE uint to_word(uint number) { return number; }
DEVICE float from_int(uint word) { return float(int(word)); }
DEVICE float from_bits(uint word) { return uintBitsToFloat(word); }
DEVICE float from_f16(uint word) { return unpackHalf2x16(word).x; }

#ifdef __cplusplus
DEVICE uint look_up_bytes(uint indices, uint t0, uint t1, uint t2, uint t3) {
    const uint selector = kSplitsNibbles ? indices : pick_bytes(indices | indices >> 4, 0, 0x20);
    return (t2 | t3) == 0 ? pick_bytes(t0, t1, selector) : look_up_nibbles(selector, t0, t1, t2, t3).x;
}

// These GPUs look up nibbles as they lie, in one of the two orders.
#define HAS_OWN_NIBBLE_LEVELS
DEVICE TwoWords nibble_levels(uint nibbles, bool in_order, uint t0, uint t1, uint t2, uint t3) {
    const uvec2 found = look_up_nibbles(nibbles, t0, t1, t2, t3);
    if (in_order != kSplitsNibbles) return {{found.x, found.y}};
    return {{pick_bytes(found.x, found.y, kSplitsNibbles ? 0x05010400 : 0x6420),
             pick_bytes(found.x, found.y, kSplitsNibbles ? 0x07030602 : 0x7531)}};
}
#else
uint look_up_bytes(uint indices, uint t0, uint t1, uint t2, uint t3) {
    uint found = 0u;
    UNROLLED (i, 4) {
        const uint index = indices >> 8 * i;
        const bool is_odd = (index & 4u) != 0u, is_upper = (t2 | t3) != 0u && (index & 8u) != 0u;
        found |= (mix(mix(t0, t1, is_odd), mix(t2, t3, is_odd), is_upper) >> (index & 3u) * 8u & 255u)
                 << 8 * i;
    }
    return found;
}
#endif

DEVICE TwoWords look_up_entries(QuantRow row, int first, int count, uint a, uint b) {
    Halves book = row.codebooks + first;
    TwoWords found = {{a, b}};
    UNROLLED (i, 2)
        found.at[i] = uint(AT(book, found.at[i] & uint(count - 1))) | uint(AT(book, found.at[i] >> 16)) << 16;
    return found;
}

#define Word uint
#define Real float
#define DECODER DEVICE
#include "format/quant_decoders.h"
#undef Word
#undef Real

// Four codes, less their bias. Each becomes the last byte of the float 2^23, which is then taken off.
DEVICE vec4 quant_levels(uint codes, int bias) {
    vec4 levels;
    UNROLLED (j, 4)
        levels[j] = uintBitsToFloat((codes >> 8 * j & 255u) | 0x4b000000u) - float(8388608 + bias);
    return levels;
}

DEVICE vec4 quant_values(uint codes, float scale, float minimum, int bias) {
    vec4 values = quant_levels(codes, bias);
    UNROLLED (j, 4) values[j] = scale * values[j] - minimum;
    return values;
}

#define QUANT_VALUES(g, i, bias) quant_values((g).codes[i], (g).scales[(i) / 4], (g).minimums[(i) / 4], bias)

DEVICE bool is_routed(IN(Gemm) p) { return IS_SET(p.experts.tiles) || IS_SET(p.experts.ids); }

DEVICE WeightShape shape_of(IN(Gemm) p, bool is_up) {
    WeightShape shape = p.shape;
    if (is_up) shape = p.up_shape;
    return shape;
}

// A routed expert's tensor scale is the last part of its matrix's slot, as device/expert.h has it.
DEVICE QuantRow quant_row(IN(Gemm) p, int format, BlockTile s, bool is_up, int row) {
    const int matrix = is_up ? 1 : s.matrix;
    const WeightShape shape = shape_of(p, is_up);
    QuantRow found = {shaped_row(p, shape, s, is_up, row), p.codebooks, p.matrices[matrix].tensor_scale, 1};
    is_global(found.planes.codes);
    if (format != kNvfp4Number) return found;
    is_global(found.planes.scales);
    const Planes planes = {0l, is_up ? s.up.scales : s.own.scales};
    const uint64_t offset = (wide_product(p.matrices[matrix].rows, shape.scale_row_bytes) + 255ul) & ~255ul;
    const float stored =
        AT(Floats(is_routed(p) ? first_row_of(planes).scales + offset : Address(p.codebooks)), 0);
    if (is_routed(p)) found.tensor_scale = stored;
    return found;
}

DEVICE_CODE_END
#endif
