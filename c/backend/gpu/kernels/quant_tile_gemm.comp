// Gemm of a quant for many tokens, on fragments, in the tiles of gemm_tile.h. A weight goes in as two F16
// terms, in units of a power of two that suits its row's largest scale.
#include "backend/gpu/kernels/quants.h"

KERNEL_BEGIN(quant_tile_gemm, Gemm)
CONSTANT(0, int, kFormat);  // or 0: the shape's
CONSTANT(1, int, kTokens);

BLOCK_SHARED(uint, row_exponents, kGemmTileRows);

DEVICE float row_unit(int row) { return e8m0(row_exponents[row]); }

#include "backend/gpu/kernels/gemm_tile.h"

// Two neighbours have the two groups of a row's stage.
CONST int kWeightLoads = (2 * kRows + kThreads - 1) / kThreads;

QuantRow rows[kWeightLoads];
QuantGroup weights[kWeightLoads];

DEVICE int format() { return kFormat > 0 ? kFormat : int(a.shape.format); }
DEVICE int loaded_row(int i) { return (i * kThreads + thread_index()) / 2; }
DEVICE bool is_loaded(int i) { return 2 * kRows >= kThreads || loaded_row(i) < kRows; }

// No weight is larger than 128 scales and a minimum, and in the row's unit that is below 2^15.
DEVICE void find_row_exponents() {
    UNROLLED (i, kWeightLoads) {
        int top = 0;
        ROLLED for (int group = thread_index() % 2; group < a.shape.cols / kGroupCols; group += 2) {
            const QuantGroup g = decode_group(format(), rows[i], group);
            UNROLLED (part, 2)
                top = max(
                    top,
                    int(floatBitsToUint(128.0f * abs(g.scales[part]) + abs(g.minimums[part])) >> 23 & 255u));
        }
        top = max(top, exchange(top, 1));
        if (is_loaded(i)) row_exponents[loaded_row(i)] = uint(max(top - 14, 1));
    }
    barrier();
}

DEVICE void share_weights(int bias, bool is_rest) {
    UNROLLED (i, kWeightLoads) {
        const int row = loaded_row(i) % kRows;
        const float factor = e8m0(254u - row_exponents[row]);
        UNROLLED (j, 4) {
            vec4 low = QUANT_VALUES(weights[i], 2 * j, bias) * factor;
            vec4 high = QUANT_VALUES(weights[i], 2 * j + 1, bias) * factor;
            UNROLLED (k, 4) {
                low[k] = term_of(low[k], is_rest);
                high[k] = term_of(high[k], is_rest);
            }
            if (is_loaded(i)) tile[row * kStride + thread_index() % 2 * 4 + j] = f16_pairs(low, high);
        }
    }
}

DEVICE void run() {
    await_inputs();
    s = locate(a);
    if (s.count == 0) return;
    UNROLLED (i, kWeightLoads)
        rows[i] = quant_row(a, s, is_up_row(loaded_row(i) % kRows), matrix_row(loaded_row(i) % kRows));
    find_tokens();
    fetch_tokens(0);
    find_row_exponents();
    UNROLLED (i, kWaveTokens * 2) outputs[i] = zero_sums();
    const int stages = a.shape.cols / kStageCols, bias = quant_traits(format()).bias;
    ROLLED for (int stage = 0; stage < stages; stage++) {
        UNROLLED (i, kWeightLoads)
            weights[i] = decode_group(format(), rows[i], 2 * stage + thread_index() % 2);
        share_tokens();
        if (stage + 1 < stages) fetch_tokens(stage + 1);
        ROLLED for (int term = 0; term < 2; term++) {
            share_weights(bias, term > 0);
            barrier();
            multiply_stage();
            barrier();
        }
    }
    store_outputs();
}
KERNEL_END
