// Gemm for many tokens, on fragments, in the tiles of gemm_tile.h.
//
// The weights go in exactly, but scaled to suit F16:
//   groups  by their row's largest scale, which multiplies the results. q8 and q4 then take two terms.
//   FP8     without their scales. A fragment's sums are kept in units of its present block's.
#include "backend/gpu/kernels/any_format.h"
#include "backend/gpu/kernels/block_tile.h"

KERNEL_BEGIN(tile_gemm, Gemm)
CONSTANT(0, Format, kFormat);
CONSTANT(1, int, kTokens);
#include "backend/gpu/kernels/decoders.h"

CONST bool kHasExponents = kFormat == kMxfp4 || kFormat == kMxfp8;  // for scales
CONST bool kHasGroups = kHasLevels || kHasExponents;
BLOCK_SHARED(uint, row_exponents, kGemmTileRows);

DEVICE float row_unit(int row) {
    if (!kHasGroups) return 1.0f;
    return kHasLevels ? e8m0(min(row_exponents[row], 253u)) * (1.0f / 128.0f)
                      : e8m0(row_exponents[row]) * (float(kGrowth) / 32768.0f);
}

#include "backend/gpu/kernels/gemm_tile.h"

CONST int kRowUnits = kStageCols / kUnitCols;
CONST int kWeightLoads = (kRows * kRowUnits + kThreads - 1) / kThreads;

WeightRow rows[kWeightLoads];
Unit weights[kWeightLoads];

DEVICE WeightRow tile_row(int row) { return weight_row(a, s, is_up_row(row), matrix_row(row)); }

DEVICE int loaded_row(int i) { return (i * kThreads + thread_index()) / kRowUnits; }
DEVICE bool is_loaded(int i) { return kRows * kRowUnits >= kThreads || loaded_row(i) < kRows; }

// Of the largest scale, as a float has it.
DEVICE void find_row_exponents() {
    for (int i = thread_index(); i < 2 * kRows; i += kThreads) {
        Words scales = Words(tile_row(i / 2).scales);
        const int words = a.shape.scale_row_bytes / 4;
        uint top = 0u;
        for (int first = i % 2 * 8; first < words; first += 16)
            UNROLLED (j, 8) {
                const uint word = AT(scales, min(first + j, words - 1));
                UNROLLED (k, kHasLevels ? 2 : 4)
                    top = max(top, word >> (kHasLevels ? 16 * k + 7 : 8 * k) & 255u);
            }
        row_exponents[i / 2] = uint(max(int(top), exchange(int(top), 1)));
    }
    barrier();
}

DEVICE void fetch(int stage) {
    UNROLLED (i, kWeightLoads)
        if (is_loaded(i)) weights[i] = load_unit(rows[i], stage * kRowUnits + thread_index() % kRowUnits);
    fetch_tokens(stage);
}

// A block whose scale is smaller than this counts as zeros, so that the sums in its units do not overflow.
DEVICE bool has_scale(uint stored) { return (stored >> 23 & 255u) > 47u; }

// The j-th eight weights of a unit.
DEVICE uvec4 scaled_weights(Unit unit, int j, uint row_exponent, bool is_rest) {
    if (kFormat == kF16) return decode_f16(unit, j);
    if (kFormat == kFp8) return scale_f16(decode_f16(unit, j), has_scale(unit.scale) ? 0x5c00u : 0u);
    if (kHasExponents)
        return scale_f16(decode_f16(unit, j), uint(max(30 + int(unit.scale - row_exponent), 0)) << 10);
    const float factor = kHasLevels ? bf16(unit.scale) * e8m0(254u - min(row_exponent, 253u)) * 128.0f : 1.0f;
    vec4 low = decode_floats(unit, 2 * j) * factor, high = decode_floats(unit, 2 * j + 1) * factor;
    UNROLLED (k, kHasLevels ? 4 : 0) {
        low[k] = term_of(low[k], is_rest);
        high[k] = term_of(high[k], is_rest);
    }
    return f16_pairs(low, high);
}

DEVICE void share_stage(bool is_rest) {
    UNROLLED (i, kWeightLoads) {
        const int row = loaded_row(i), at = row * kStride + thread_index() % kRowUnits * (kUnitCols / 8);
        const uint exponent = kHasGroups ? row_exponents[row % kRows] : 0u;
        UNROLLED (j, kUnitCols / 8)
            if (is_loaded(i)) tile[at + j] = scaled_weights(weights[i], j, exponent, is_rest);
    }
    if (!is_rest) share_tokens();
}

DEVICE void scale_sums(vec2 factors) {
    UNROLLED (t, kWaveTokens) {
        outputs[2 * t] = scaled(outputs[2 * t], factors.x);
        outputs[2 * t + 1] = scaled(outputs[2 * t + 1], factors.y);
    }
}

DEVICE float next_unit(uint scale, float unit) { return has_scale(scale) ? uintBitsToFloat(scale) : unit; }

DEVICE void multiply_stages() {
    Words first_scales = Words(tile_row(first_row(0)).scales),
          second_scales = Words(tile_row(first_row(1)).scales);
    uvec2 scales = kFormat == kFp8 ? uvec2(AT(first_scales, 0), AT(second_scales, 0)) : uvec2(0u, 0u);
    vec2 units = vec2(1.0f, 1.0f);
    const int stages = a.shape.cols / kStageCols;
    ROLLED for (int stage = 0; stage < stages; stage++) {
        if (kFormat == kFp8 && stage % 2 == 0) {
            const vec2 next = vec2(next_unit(scales.x, units.x), next_unit(scales.y, units.y));
            if (next.x != units.x || next.y != units.y) scale_sums(vec2(units.x / next.x, units.y / next.y));
            units = next;
            const int block = min(stage + 2, stages - 1) / 2;
            scales = uvec2(AT(first_scales, block), AT(second_scales, block));
        }
        ROLLED for (int term = 0; term < (kHasLevels ? 2 : 1); term++) {
            share_stage(term > 0);
            barrier();
            if (term == (kHasLevels ? 1 : 0) && stage + 1 < stages) fetch(stage + 1);
            multiply_stage();
            barrier();
        }
    }
    if (kFormat == kFp8) scale_sums(units);
}

DEVICE void run() {
    prepare_levels();
    await_inputs();
    s = locate(a);
    if (s.count == 0) return;
    UNROLLED (i, kWeightLoads) rows[i] = tile_row(loaded_row(i) % kRows);
    find_tokens();
    fetch(0);
    if (kHasGroups) find_row_exponents();
    UNROLLED (i, kWaveTokens * 2) outputs[i] = zero_sums();
    multiply_stages();
    store_outputs();
}
KERNEL_END
