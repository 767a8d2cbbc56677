// Gemm for a few tokens in one of the CPU's arithmetics, which device/arithmetic.h defines: a thread plays
// one lane of the CPU's vector, and there are `splits` of them. It runs the experts that either device might
// compute. With packed dot products, it also runs any matrix in MXFP4, q8 or q4. A gated result is staged,
// and any other is stored as floats.
#include "backend/gpu/kernels/any_format.h"
#include "backend/gpu/kernels/block_tile.h"
#include "backend/gpu/kernels/wide_exchange.h"

KERNEL_BEGIN(ordered_gemv, Gemm)
CONSTANT(0, Terms, kTerms);
CONSTANT(1, Format, kFormat);  // ignored for kSingles
CONSTANT(2, int, kMatrices);
CONSTANT(3, int, kTokens);
#include "backend/gpu/kernels/decoders.h"

CONST int kBlockRows = kGroupCols;  // so that a block has a whole group of the next matmul's inputs
CONST int kMostLanes = 16;
CONST int kTermCols = kTerms == kIntegerGroups ? kUnitCols
                      : kTerms == kBlockPairs  ? kBlockSide / kMostLanes
                      : kTerms == kPairs       ? 2
                                               : 1;
CONST int kBatch = kTerms == kSingles ? 1 : (kTerms == kPairs ? 8 : 4) / (kTokens > 1 ? 2 : kMatrices);
LAUNCH_BOUNDS(kBlockRows* kMostLanes, kTokens > 1 ? 1 : 2);
BLOCK_SHARED(float, results, kTokens* kBlockRows);
#include "backend/gpu/kernels/gated_results.h"

WeightRow rows[kMatrices];
Address x[kTokens];
float sums[kMatrices * kTokens];

// Sixteen lanes share a block. In each half of it, or of a group of MXFP8, four of them share 16 columns, and
// take their pairs in turn.
DEVICE int block_pair_col(int term, int pair) {
    const int lane = term & (kMostLanes - 1);
    const int run = kFormat == kMxfp8 ? (lane >> 2) * 2 + pair / 2 : pair / 2 * 4 + (lane >> 2);
    return (term >> 4) * kBlockSide + run * 16 + pair % 2 * 8 + (lane & 3) * 2;
}

DEVICE Unit load_term(WeightRow row, int term) {
    if (kTerms == kIntegerGroups) return load_unit(row, term);
    const bool may_pass_end = kTerms == kBlockPairs && kFormat == kMxfp8;
    const int col = may_pass_end ? min(term * kTermCols, a.shape.cols - 1) : term * kTermCols;
    Unit w = {uvec4(0u), kTerms == kSingles ? 0u : load_scale(kFormat, row, col)};
    if (kTerms == kSingles) w.codes.x = floatBitsToUint(weight_at(a.shape.format, row, term));
    if (kTerms == kPairs)
        w.codes.x = kFormat == kBf16 ? AT(Words(row.codes), term) : uint(AT(Halves(row.codes), term));
    UNROLLED (pair, 4)
        if (kTerms == kBlockPairs && block_pair_col(term, pair) < a.shape.cols)
            w.codes[pair] = uint(AT(Halves(row.codes + block_pair_col(term, pair)), 0));
    return w;
}

// Of the two low bytes.
DEVICE vec2 fp8_floats(uint codes, float factor) {
    const vec2 small = unpackHalf2x16(fp8_pair((codes << 8 & 0xff00u) | codes << 16));
    return vec2(small.x * factor, small.y * factor);
}

DEVICE float add_pair(float sum, vec2 w, Address inputs, int col) {
    const vec2 v = AT(Vec2s(Floats(inputs) + col), 0);
    return fused(w.x, v.x, fused(w.y, v.y, sum));
}

DEVICE float add_integers(float sum, Unit w, Address inputs, int term) {
    int total = 0;
    UNROLLED (i, kUnitCols / 16) {
        const uvec4 v = AT(Uvec4s(inputs + term * kUnitCols), i);
        UNROLLED (j, 4)
            total = dot_int8(kHasNibbles ? nibble_levels(w.codes[2 * i + j / 2])[j % 2] : w.codes[j], v[j],
                             total);
    }
    const float step = AT(Floats(inputs + a.shape.cols), uint(term * kUnitCols) / uint(kGroupCols));
    return fused(float(total), scale_value(kFormat, w.scale) * ((kFormat == kMxfp4 ? 0.5f : 1.0f) * step),
                 sum);
}

DEVICE float add_term(float sum, Unit w, Address inputs, int term) {
    const float scale = scale_value(kFormat, w.scale);
    if (kTerms == kIntegerGroups) return add_integers(sum, w, inputs, term);
    if (kTerms == kSingles) return fused(uintBitsToFloat(w.codes.x), AT(Floats(inputs), term), sum);
    if (kTerms == kPairs) {
        const vec2 pair = kFormat == kBf16 ? vec2(bf16(w.codes.x), bf16(w.codes.x >> 16))
                                           : fp8_floats(w.codes.x, float(kGrowth) * scale);
        return add_pair(sum, pair, inputs, 2 * term);
    }
    float block = 0.0f;
    UNROLLED (pair, 4)
        if (block_pair_col(term, pair) < a.shape.cols)
            block = add_pair(block, fp8_floats(w.codes[pair], float(kGrowth)), inputs,
                             block_pair_col(term, pair));
    return fused(block, scale, sum);
}

// The CPU adds within each four lanes first, but it transposes integer groups, which reverses that.
DEVICE float sum_lanes(float sum) {
    const bool is_transposed = kTerms == kIntegerGroups;
    if (!is_transposed) sum = warp_sum(sum, 4);
    for (int mask = a.splits / 2; mask >= (is_transposed ? 1 : 4); mask /= 2)
        sum += exchange_in_block(sum, mask);
    return sum;
}

DEVICE void add_chunk(int first, int end) {
    UNROLLED (i, kMatrices * kTokens) sums[i] = 0.0f;
    const int lanes = a.splits;
    ROLLED for (int term = first + (thread_index() & (lanes - 1)); term < end; term += kBatch * lanes) {
        Unit w[kBatch * kMatrices];
        UNROLLED (i, kBatch * kMatrices)
            w[i] = load_term(rows[i % kMatrices], min(term + i / kMatrices * lanes, end - 1));
        uint all = 0u;  // with two matrices, all loads must be issued before the first is used
        UNROLLED (i, kBatch * kMatrices) all |= w[i].codes.x;
        UNROLLED (i, kBatch * kMatrices) w[i].codes.x ^= kMatrices > 1 ? zero_after(all) : 0u;
        UNROLLED (b, kBatch)
            UNROLLED (i, kMatrices * kTokens) {
                const float sum = add_term(sums[i], w[b * kMatrices + i / kTokens], x[i % kTokens],
                                           min(term + b * lanes, end - 1));
                sums[i] = term + b * lanes < end ? sum : sums[i];
            }
    }
}

DEVICE void run() {
    prepare_levels();
    await_inputs();
    const BlockTile s = locate(a);
    if (s.count == 0) return;
    const int row = thread_index() >> findMSB(a.splits), lane = thread_index() & (a.splits - 1);
    UNROLLED (m, kMatrices) rows[m] = weight_row(a, s, m > 0, s.first_row + row);
    UNROLLED (t, kTokens) x[t] = input_row(a, s, t);
    const int cols = a.shape.cols, chunk_terms = a.chunk_cols / kTermCols;
    const int terms =
        kTerms == kBlockPairs ? (cols + kBlockSide - 1) / kBlockSide * kMostLanes : cols / kTermCols;
    float totals[kMatrices * kTokens];
    UNROLLED (i, kMatrices * kTokens) totals[i] = 0.0f;
    ROLLED for (int first = 0; first < terms; first += chunk_terms) {
        add_chunk(first, min(terms, first + chunk_terms));
        UNROLLED (i, kMatrices * kTokens) totals[i] += sum_lanes(sums[i]);
    }
    UNROLLED (t, kTokens) {
        if (lane != t) continue;
        if (kMatrices == 1) store_result(a, s, t, s.first_row + row, totals[t]);
        if (kMatrices > 1)
            results[t * kBlockRows + row] =
                activate(totals[t], totals[(kMatrices - 1) * kTokens + t], a.activation);
    }
    if (kMatrices > 1) stage_results(s);
}
KERNEL_END
