// A block's tile of a Gemm on fragments: kTokens tokens by 128 rows. Stage by stage, 64 columns of both pass
// through shared memory as F16, while the next stage's are on their way to registers. The weights are left to
// the kernel, which includes this after row_unit(row), the factor of a row's results.

CONST int kRows = kGemmTileRows, kStageCols = 64;
CONST int kStride = kStageCols / 8 + 1;  // vectors: eight rows then cover all banks
CONST int kTokensAt = kRows * kStride, kResultStride = kRows / 4 + 1;
BLOCK_SHARED(uvec4, tile, (kRows + kTokens) * kStride);
#include "backend/gpu/kernels/fragments.h"
LAUNCH_BOUNDS(kThreads, kLeastBlocks);

CONST int kTokenLoads = kTokens * 8 / kThreads;

// A wave has two fragments of rows, of which the second is up's if gated, and every other fragment of tokens.
CONST int kWaveTokens = kTokens / 32;

BlockTile s;
Address tokens[kTokenLoads];
uvec4 inputs[kTokenLoads];
Sums outputs[kWaveTokens * 2];

// Which of the weights a row of the tile is.
DEVICE bool is_up_row(int row) { return a.gated && (row & 16) != 0; }
DEVICE int matrix_row(int row) { return s.first_row + (a.gated ? (row >> 5) * 16 + (row & 15) : row); }

DEVICE void find_tokens() {
    UNROLLED (i, kTokenLoads)
        tokens[i] = input_row(a, s, (i * kThreads + thread_index()) / 8) + thread_index() % 8 * 16;
}

DEVICE void fetch_tokens(int stage) {
    UNROLLED (i, kTokenLoads) inputs[i] = AT(Uvec4s(tokens[i]), stage * 8);
}

DEVICE void share_tokens() {
    UNROLLED (i, kTokenLoads)
        tile[kTokensAt + (i * kThreads + thread_index()) / 8 * kStride + thread_index() % 8] = inputs[i];
}

// The bits that an F16 has room for, or the rest.
DEVICE float term_of(float value, bool is_rest) {
    const float leading = uintBitsToFloat(floatBitsToUint(value) & 0xffffe000u);
    return is_rest ? value - leading : leading;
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

DEVICE void store_outputs() {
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
