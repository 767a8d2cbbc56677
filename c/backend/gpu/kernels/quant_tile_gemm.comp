// Gemm of a quant for many tokens, on fragments, in the tiles of gemm_tile.h. A weight goes in as two F16
// terms, in units of a power of two that suits its row.
//
// Finding a row's largest scale beforehand would read it twice. So its first scales give the unit, with room
// to spare, and the rare tile in which that room is too little is multiplied again.
#include "backend/gpu/kernels/quants.h"

KERNEL_BEGIN(quant_tile_gemm, Gemm)
CONSTANT(0, int, kFormat);  // or 0: that of each matrix
CONSTANT(1, int, kTokens);

BLOCK_SHARED(float, row_units, kGemmTileRows);
BLOCK_SHARED(int, has_overflowed, 1);

DEVICE float row_unit(int row) { return row_units[row]; }

#include "backend/gpu/kernels/gemm_tile.h"

// Two neighbours have the two groups of a row's stage.
CONST int kWeightLoads = (2 * kRows + kThreads - 1) / kThreads;
CONST int kLargestExponent = 14, kSpareBits = 7, kPrefetchStages = 8;

QuantRow rows[kWeightLoads];
float tensor_scales[kWeightLoads];
int biases[kWeightLoads];
int unit_exponents[kWeightLoads];
int top_exponents[kWeightLoads];  // of the largest weight so far
uvec4 rests[kWeightLoads * 4];

DEVICE int loaded_row(int i) { return (i * kThreads + thread_index()) / 2 % kRows; }
DEVICE bool is_loaded(int i) { return 2 * kRows >= kThreads || thread_index() < 2 * kRows; }
DEVICE int format(int i) { return kFormat > 0 ? kFormat : int(shape_of(a, is_up_row(loaded_row(i))).format); }

// The levels of these times their scales fit one F16.
DEVICE bool is_one_term(Format format) { return int(format) >= kGgmlMxfp4Number; }

// No weight is larger than 128 scales and a minimum.
DEVICE int top_exponent(QuantGroup g) {
    int top = 0;
    UNROLLED (part, 2)
        top =
            max(top, int(floatBitsToUint(128.0f * abs(g.scales[part]) + abs(g.minimums[part])) >> 23 & 255u));
    return top;
}

// The first terms go into the tile, and the second into `rests`.
DEVICE void share_weights(int i, QuantGroup g) {
    const float factor = e8m0(uint(254 - unit_exponents[i]));
    UNROLLED (j, 4) {
        const float scale = g.scales[j / 2] * factor, minimum = g.minimums[j / 2] * factor;
        vec4 leading[2], rest[2];
        UNROLLED (part, 2) {
            const vec4 levels = quant_levels(g.codes[2 * j + part], biases[i]);
            UNROLLED (k, 4) {
                const float value = fused(scale, levels[k], -minimum);
                leading[part][k] = term_of(value, false);
                rest[part][k] = term_of(value, true);
            }
        }
        rests[4 * i + j] = f16_pairs(rest[0], rest[1]);
        if (is_loaded(i))
            tile[loaded_row(i) * kStride + thread_index() % 2 * 4 + j] = f16_pairs(leading[0], leading[1]);
    }
}

DEVICE void share_rests() {
    UNROLLED (i, kWeightLoads * 4)
        if (is_loaded(i / 4)) tile[loaded_row(i / 4) * kStride + thread_index() % 2 * 4 + i % 4] = rests[i];
}

DEVICE void multiply_rows(bool chooses_units) {
    const int stages = a.shape.cols / kStageCols, stage_bytes = a.shape.row_bytes / stages;
    const bool has_rests = !is_one_term(a.shape.format) || (a.gated && !is_one_term(a.up_shape.format));
    UNROLLED (i, kWaveTokens * 2) outputs[i] = zero_sums();
    fetch_tokens(0);
    ROLLED for (int stage = 0; stage < stages; stage++) {
        UNROLLED (i, kWeightLoads) {
            if (kStartsEarly && stage + kPrefetchStages < stages)
                prefetch(rows[i].planes.codes + (stage + kPrefetchStages) * stage_bytes);
            const QuantGroup g = decode_group(format(i), rows[i], 2 * stage + thread_index() % 2, false);
            top_exponents[i] = max(top_exponents[i], top_exponent(g));
            if (stage == 0 && chooses_units)
                unit_exponents[i] = max(
                    max(top_exponents[i], exchange(top_exponents[i], 1)) - kLargestExponent + kSpareBits, 1);
            share_weights(i, g);
        }
        share_tokens();
        if (stage + 1 < stages) fetch_tokens(stage + 1);
        ROLLED for (int term = 0; term < (has_rests ? 2 : 1); term++) {
            if (term > 0) share_rests();
            barrier();
            multiply_stage();
            barrier();
        }
    }
}

DEVICE void run() {
    await_inputs();
    s = locate(a);
    if (s.count == 0) return;
    if (thread_index() == 0) has_overflowed[0] = 0;
    UNROLLED (i, kWeightLoads) {
        rows[i] = quant_row(a, format(i), s, is_up_row(loaded_row(i)), matrix_row(loaded_row(i)));
        tensor_scales[i] = rows[i].tensor_scale;
        rows[i].tensor_scale = 1.0f;
        biases[i] = quant_traits(format(i)).bias;
        top_exponents[i] = 0;
    }
    find_tokens();
    ROLLED for (int attempt = 0; attempt < 2; attempt++) {
        multiply_rows(attempt == 0);
        UNROLLED (i, kWeightLoads) {
            const int least_unit = max(top_exponents[i], exchange(top_exponents[i], 1)) - kLargestExponent;
            if (least_unit > unit_exponents[i]) has_overflowed[0] = 1;
            unit_exponents[i] = max(unit_exponents[i], least_unit);
            if (is_loaded(i) && thread_index() % 2 == 0)
                row_units[loaded_row(i)] = e8m0(uint(unit_exponents[i])) * tensor_scales[i];
        }
        barrier();
        if (has_overflowed[0] == 0) break;
    }
    store_outputs();
}
KERNEL_END
