// Many tokens times a matrix of a few long rows, such as a hyper-connection's, as exactly as in float32. It
// is bound by reading the tokens, so they go straight into fragments, each as two terms of TF32. A block
// takes 16 or 32 tokens and one part of the columns, which its warps divide again.
#include <numeric>

#include "backend/gpu/kernels/block_tile.h"
#include "backend/gpu/launch/launches.h"

namespace spillway {

constexpr int kNarrowWarps = 8, kNarrowRows = 24;
constexpr int kStepCols = 16;  // a lane has four neighbours of each token and row

struct TwoTerms {
    uvec4 high, low;

    DEVICE explicit TwoTerms(vec4 values) {
        UNROLLED (i, 4) {
            high[i] = floatBitsToUint(values[i]) & 0xffffe000;
            low[i] = floatBitsToUint(values[i] - uintBitsToFloat(high[i]));
        }
    }
};

template <bool kIsBf16>
DEVICE vec4 four_weights(const uint8_t* row, int col) {
    if (!kIsBf16) return *Vec4s(row + 4 * col);
    const uvec2 pairs = *Uvec2s(row + 2 * col);
    return {bf16(pairs.x), bf16(pairs.x >> 16), bf16(pairs.y), bf16(pairs.y >> 16)};
}

// Of tokens g and g + 8 with row g.
DEVICE void add_products(float (&sums)[4], const uvec4& upper, const uvec4& lower, const uvec4& w) {
    mma_tf32(sums, {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
    mma_tf32(sums, {upper.z, lower.z, upper.w, lower.w}, w.z, w.w);
}

template <bool kIsBf16, int kNarrowTokens>
static __global__ __launch_bounds__(kNarrowWarps* kWarpSize, 2) void multiply_narrow(const IN_PLACE Gemm p) {
    constexpr int kTogether = 2;  // steps, whose loads are in flight at once
    __shared__ float partials[kNarrowWarps][kNarrowTokens][kNarrowRows];
    const DependentLaunch dependency(p.order);
    const int first_token = block_x() * kNarrowTokens, g = lane_index() / 4, q = lane_index() % 4;
    const BlockTile s = {0, 0, first_token, min(kNarrowTokens, p.tokens - first_token), planes_of(p, 0, 0)};
    const uint8_t *x[kNarrowTokens / 8], *w[kNarrowRows / 8];
    UNROLLED (i, kNarrowTokens / 8) x[i] = input_row(p, s, 8 * i + g);
    UNROLLED (i, kNarrowRows / 8) w[i] = weight_row(p, s, false, 8 * i + g).codes;
    const int cols = p.shape.cols / (p.heads * kNarrowWarps), first = warp_index() * cols;
    const int part_col = block_z() * kNarrowWarps * cols;
    dependency.await();
    float sums[kNarrowTokens / 16][kNarrowRows / 8][4] = {};
    ROLLED for (int col = first + 4 * q; col < first + cols; col += kTogether * kStepCols) {
        vec4 tokens[kTogether][kNarrowTokens / 8], weights[kTogether][kNarrowRows / 8];
        UNROLLED (step, kTogether) {
            UNROLLED (i, kNarrowTokens / 8) tokens[step][i] = *Vec4s(x[i] + 4 * (col + step * kStepCols));
            UNROLLED (i, kNarrowRows / 8)
                weights[step][i] = four_weights<kIsBf16>(w[i], part_col + col + step * kStepCols);
        }
        UNROLLED (step, kTogether)
            UNROLLED (m, kNarrowTokens / 16)
                UNROLLED (n, kNarrowRows / 8) {
                    const TwoTerms upper(tokens[step][2 * m]), lower(tokens[step][2 * m + 1]),
                        row(weights[step][n]);
                    add_products(sums[m][n], upper.low, lower.low, row.high);
                    if (!kIsBf16) add_products(sums[m][n], upper.high, lower.high, row.low);
                    add_products(sums[m][n], upper.high, lower.high, row.high);
                }
    }
    UNROLLED (m, kNarrowTokens / 16)
        UNROLLED (i, kNarrowRows / 2)
            partials[warp_index()][16 * m + i % 4 / 2 * 8 + g][i / 4 * 8 + 2 * q + i % 2] =
                sums[m][i / 4][i % 4];
    __syncthreads();
    ROLLED for (int i = thread_index(); i < s.count * kNarrowRows; i += thread_count()) {
        const int token = i / kNarrowRows, row = i % kNarrowRows;
        float sum = 0;
        UNROLLED (warp, kNarrowWarps) sum += partials[warp][token][row];
        if (row < p.matrices[0].rows) result_row(p, s, token)[row] = sum;
    }
}

int narrow_parts(const Weight& w) {
    constexpr int kMostParts = 8, kLeastPartCols = kNarrowWarps * 2 * kStepCols;
    const bool is_narrow = (w.format == Format::f32 || w.format == Format::bf16) && w.rows <= kNarrowRows;
    return is_narrow && w.cols % kLeastPartCols == 0 ? int(std::gcd(w.cols / kLeastPartCols, kMostParts)) : 0;
}

template <int kTokens>
static Launch launch_narrow(const Gemm& p) {
    return launch_of(handle_of(p.shape.format == Format::bf16 ? multiply_narrow<true, kTokens>
                                                              : multiply_narrow<false, kTokens>),
                     {{ceil_div(p.tokens, kTokens), 1, p.heads}, kNarrowWarps * kWarpSize}, p);
}

Launch narrow_gemm(const Gemm& p) { return p.tokens > 512 ? launch_narrow<32>(p) : launch_narrow<16>(p); }

}  // namespace spillway
