// Gemm for many tokens, on fragments: kTokens of them by 128 rows in a block. Stage by stage, 64 columns of
// both pass through shared memory as F16, while the next stage's are on their way to registers.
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

CONST int kRows = 128, kStageCols = 64;
CONST int kStride = kStageCols / 8 + 1;  // vectors: eight rows then cover all banks
CONST int kTokensAt = kRows * kStride, kResultStride = kRows / 4 + 1;
BLOCK_SHARED(uvec4, tile, (kRows + kTokens) * kStride);
BLOCK_SHARED(uint, row_exponents, kRows);
#include "backend/gpu/kernels/fragments.h"
LAUNCH_BOUNDS(kThreads, kLeastBlocks);

CONST bool kHasExponents = kFormat == kMxfp4 || kFormat == kMxfp8;  // for scales
CONST bool kHasGroups = kHasLevels || kHasExponents;
CONST int kRowUnits = kStageCols / kUnitCols;
CONST int kWeightLoads = (kRows * kRowUnits + kThreads - 1) / kThreads, kTokenLoads = kTokens * 8 / kThreads;

// A wave has two fragments of rows, of which the second is up's if gated, and every other fragment of tokens.
CONST int kWaveTokens = kTokens / 32;

BlockTile s;
WeightRow rows[kWeightLoads];
Unit weights[kWeightLoads];
Address tokens[kTokenLoads];
uvec4 inputs[kTokenLoads];
Sums outputs[kWaveTokens * 2];

DEVICE WeightRow tile_row(int row) {
    if (!a.gated) return weight_row(a, s, false, s.first_row + row);
    return weight_row(a, s, (row & 16) != 0, s.first_row + (row >> 5) * 16 + (row & 15));
}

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
    UNROLLED (i, kTokenLoads) inputs[i] = AT(Uvec4s(tokens[i]), stage * 8);
}

// A block whose scale is smaller than this counts as zeros, so that the sums in its units do not overflow.
DEVICE bool has_scale(uint stored) { return (stored >> 23 & 255u) > 47u; }

// The bits that an F16 has room for, or the rest.
DEVICE float term_of(float value, bool is_rest) {
    const float leading = uintBitsToFloat(floatBitsToUint(value) & 0xffffe000u);
    return is_rest ? value - leading : leading;
}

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

DEVICE float row_unit(int row) {
    if (!kHasGroups) return 1.0f;
    return kHasLevels ? e8m0(min(row_exponents[row], 253u)) * (1.0f / 128.0f)
                      : e8m0(row_exponents[row]) * (float(kGrowth) / 32768.0f);
}

DEVICE void share_stage(bool is_rest) {
    UNROLLED (i, kWeightLoads) {
        const int row = loaded_row(i), at = row * kStride + thread_index() % kRowUnits * (kUnitCols / 8);
        const uint exponent = kHasGroups ? row_exponents[row % kRows] : 0u;
        UNROLLED (j, kUnitCols / 8)
            if (is_loaded(i)) tile[at + j] = scaled_weights(weights[i], j, exponent, is_rest);
    }
    UNROLLED (i, kTokenLoads) {
        const int token = (i * kThreads + thread_index()) / 8;
        if (!is_rest) tile[kTokensAt + token * kStride + thread_index() % 8] = inputs[i];
    }
}

DEVICE int first_token(int t) { return (2 * t + wave_index() / 4) * 16; }
DEVICE int first_row(int f) { return wave_index() % 4 * 32 + f * 16; }

// Tokens beyond the last repeat it, and their sums are never stored. On matrix cores, a branch that skips
// them costs more than they do.
DEVICE void multiply_stage() {
    UNROLLED_TWICE for (int k = 0; k < kStageCols / 16; k++) {
        const Right first = load_right(first_row(0) * kStride + 2 * k, kStride);
        const Right second = load_right(first_row(1) * kStride + 2 * k, kStride);
        UNROLLED (t, kWaveTokens) {
            if (kHasMatrixCores || t == 0 || first_token(t) < s.count) {
                const Left x = load_left(kTokensAt + first_token(t) * kStride + 2 * k, kStride);
                outputs[2 * t] = multiply_add(x, first, outputs[2 * t]);
                outputs[2 * t + 1] = multiply_add(x, second, outputs[2 * t + 1]);
            }
        }
    }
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

DEVICE vec4 four_sums(int token, int row, float token_unit) {
    const vec4 units = vec4(row_unit(row), row_unit(row + 1), row_unit(row + 2), row_unit(row + 3));
    return as_floats(tile[token * kResultStride + row / 4]) * token_unit * units;
}

// The 32 tokens from `first` on, whose sums lie in the tile.
DEVICE void store_results(int first) {
    const int fours = a.block_rows / 4, matrix_rows = a.matrices[s.matrix].rows;
    ROLLED for (int i = thread_index(); i < min(32, s.count - first) * fours; i += kThreads) {
        const int token = i >> findMSB(fours), row = (i & (fours - 1)) * 4;
        Address input_end = row_of(a.x, input_index(a, s, first + token) + 1);
        const float token_unit = AT(Floats(input_end - kUnitBytes), 0);
        vec4 y = four_sums(token, a.gated ? row + (row & ~15) : row, token_unit);
        if (a.gated) {
            const vec4 up = four_sums(token, row + (row & ~15) + 16, token_unit);
            UNROLLED (j, 4) y[j] = activate(y[j], up[j], a.activation);
        }
        Floats to = result_row(a, s, first + token);
        if (s.first_row + row + 4 <= matrix_rows && uint64_t(to) % 16ul == 0ul)
            AT(Vec4s(to + s.first_row + row), 0) = y;
        else
            store_some(to, s.first_row + row, matrix_rows, y);
    }
}

DEVICE void run() {
    prepare_levels();
    await_inputs();
    s = locate(a);
    if (s.count == 0) return;
    UNROLLED (i, kWeightLoads) rows[i] = tile_row(loaded_row(i) % kRows);
    UNROLLED (i, kTokenLoads)
        tokens[i] = input_row(a, s, (i * kThreads + thread_index()) / 8) + thread_index() % 8 * 16;
    fetch(0);
    if (kHasGroups) find_row_exponents();
    UNROLLED (i, kWaveTokens * 2) outputs[i] = zero_sums();
    multiply_stages();
    ROLLED for (int first = 0; first < s.count; first += 32) {
        store_sums(outputs[0], first_token(0) * kResultStride + first_row(0) / 4, kResultStride);
        store_sums(outputs[1], first_token(0) * kResultStride + first_row(1) / 4, kResultStride);
        UNROLLED (i, 2 * kWaveTokens - 2)  // a rolled loop cannot index registers
            outputs[i] = outputs[i + 2];
        barrier();
        store_results(first);
        barrier();
    }
}
KERNEL_END
