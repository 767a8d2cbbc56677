// The transposed matmul: weighted sums of a matrix's rows. It serves attention's values, recurrent state and
// transposed weights.
#pragma once

#include "backend/cpu/simd/vector.h"

namespace spillway {
namespace {

constexpr int kTransposedTokens = 4;
constexpr int kTransposedVectors = kRegisters / 8;

// T tokens by V vectors from column `col`. Partial: the one vector runs past the last column.
template <Format F, int T, int V, bool Partial>
INLINE void transposed_tile(const TransposedMatmulArgs& b, int64_t token, int64_t col) {
    const int64_t count = Partial ? b.cols - col : kLanes;
    float* y = b.y + token * b.y_stride + col;
    Floats sums[T][V] = {};
    if (b.keep) {
        UNROLLED (t, T)
            UNROLLED (v, V) sums[t][v] = load(y + t * b.y_stride + v * kLanes, count) * b.keep[token + t];
    }
    const float* a = b.a + token * b.a_token_stride;
    for (int64_t i = 0; i < b.w.rows; i++, a += b.a_row_stride) {
        Floats w[V];
        UNROLLED (v, V) {
            const Row row = from_column<F>(row_of<F>(b.w, i), col + v * kLanes);
            w[v] = Partial ? load_weights<F>(PaddedRow<F, kLanes>(row, count).row()) : load_weights<F>(row);
        }
        UNROLLED (t, T)
            UNROLLED (v, V) sums[t][v] = fused(splat(a[t * b.a_token_stride]), w[v], sums[t][v]);
    }
    UNROLLED (t, T)
        UNROLLED (v, V) store(y + t * b.y_stride + v * kLanes, sums[t][v], count);
}

template <Format F, int V, bool Partial = false>
void transposed_columns(const TransposedMatmulArgs& b, int64_t col) {
    int64_t token = 0;
    for (; token + kTransposedTokens <= b.tokens; token += kTransposedTokens)
        transposed_tile<F, kTransposedTokens, V, Partial>(b, token, col);
    for (; token < b.tokens; token++) transposed_tile<F, 1, V, Partial>(b, token, col);
}

template <Format F>
void transposed_format(const TransposedMatmulArgs& b) {
    int64_t col = 0;
    for (; col + kTransposedVectors * kLanes <= b.cols; col += kTransposedVectors * kLanes)
        transposed_columns<F, kTransposedVectors>(b, col);
    for (; col + kLanes <= b.cols; col += kLanes) transposed_columns<F, 1>(b, col);
    if (col < b.cols) transposed_columns<F, 1, true>(b, col);
}

// A quant is decoded a tile at a time, which is then multiplied as F32.
inline void transposed_quant(const TransposedMatmulArgs& b) {
    constexpr int64_t kRows = 32, kCols = 4 * kGroupCols;
    float values[kRows][kCols], ones[kTransposedTokens];
    for (float& one : ones) one = 1;
    for (int64_t col = 0; col < b.cols; col += kCols) {
        for (int64_t row = 0; row < b.w.rows; row += kRows) {
            const int64_t rows = least(kRows, b.w.rows - row), cols = least(kCols, b.cols - col);
            for (int64_t r = 0; r < rows; r++)
                for (int64_t c = 0; c < cols; c += kGroupCols)
                    dequantize_group(b.w, row + r, (col + c) / kGroupCols, values[r] + c);
            const Weight tile = {Format::f32, reinterpret_cast<const uint8_t*>(values), nullptr, rows, kCols};
            for (int64_t t = 0; t < b.tokens; t += kTransposedTokens) {
                const float* keep = row > 0 ? ones : b.keep ? b.keep + t : nullptr;
                transposed_format<Format::f32>({b.y + t * b.y_stride + col, b.y_stride, keep,
                                                b.a + t * b.a_token_stride + row * b.a_row_stride,
                                                b.a_token_stride, b.a_row_stride,
                                                least(kTransposedTokens, b.tokens - t), tile, cols});
            }
        }
    }
}

inline void transposed_matmul(const TransposedMatmulArgs& b) {
    switch (b.w.format) {
        case Format::f32: return transposed_format<Format::f32>(b);
        case Format::f16: return transposed_format<Format::f16>(b);
        case Format::bf16: return transposed_format<Format::bf16>(b);
        case Format::mxfp4: return transposed_format<Format::mxfp4>(b);
        case Format::fp8: return transposed_format<Format::fp8>(b);
        case Format::q8: return transposed_format<Format::q8>(b);
        case Format::q4: return transposed_format<Format::q4>(b);
        case Format::mxfp8: return transposed_format<Format::mxfp8>(b);
        default: return transposed_quant(b);
    }
}

}  // namespace
}  // namespace spillway
