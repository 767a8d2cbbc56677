// The matmuls in float32.
#include <bit>

#include "backend/gpu/launch/launches.h"

#include "backend/gpu/kernels/float_gemv.comp"
#include "backend/gpu/kernels/transposed_gemm.comp"

namespace spillway {

constexpr int kBlockThreads = 256, kBlockTeams = 32, kUnitBytesOfCodes = 16;

Blocks divide_grid(Gemm& p) {
    constexpr int kMaxTileGroupBits = 3;
    if (p.gated) p.matrix_count = 1;
    int blocks = 0;
    for (Matrix& m : std::span(p.matrices, p.matrix_count))
        m.first_block = std::exchange(blocks, blocks + int(ceil_div(m.rows, p.block_rows)));
    // A single token's experts share nothing, and each is best read in one run.
    while (p.tokens > 1 && p.tile_group_bits < kMaxTileGroupBits && 1 << p.tile_group_bits < p.tiles)
        p.tile_group_bits++;
    return {int64_t(blocks) << p.tile_group_bits, ceil_div(p.tiles, 1 << p.tile_group_bits), p.heads};
}

int64_t rows_of(const Gemm& p) {
    int64_t rows = 0;
    for (const Matrix& m : std::span(p.matrices, p.matrix_count)) rows += m.rows * p.heads;
    return rows;
}

static bool has_whole_units(const WeightShape& shape) {
    return shape.cols * traits_of(shape.format).code_bits % (8 * kUnitBytesOfCodes) == 0;
}

// A row is split until the device is busy, as long as each team keeps some lines of it. With many tokens it
// is busy anyway, and only a matrix of few rows is split, so that all teams have work.
static int splits_for(const Gemm& p, bool many_tokens) {
    constexpr int64_t kBusyTeams = 1 << 14, kUsualExperts = 6, kFewRows = 256, kLineBytes = 128;
    if (many_tokens) return int(std::bit_floor(uint64_t(std::clamp<int64_t>(512 / rows_of(p), 1, 16))));
    const bool is_routed = p.experts.tiles || p.experts.ids;
    const int64_t rows = rows_of(p) * (is_routed ? kUsualExperts : 1),
                  most = rows <= kFewRows ? kBlockTeams : 8;
    int splits = 1;
    while (splits < most && rows / 2 * splits < kBusyTeams && 2 * splits * kLineBytes <= p.shape.row_bytes)
        splits *= 2;
    return splits;
}

template <int kFormat, int kAligned>
static KernelHandle gemv_kernel(int tokens, int rows) {
    if (tokens > 4) return handle_of<kernels::float_gemv<kFormat, kAligned, kFewTileTokens, 4>>();
    if (tokens > 1) return handle_of<kernels::float_gemv<kFormat, kAligned, 4, 4>>();
    if (rows > 1) return handle_of<kernels::float_gemv<kFormat, kAligned, 1, 2>>();
    return handle_of<kernels::float_gemv<kFormat, kAligned, 1, 1>>();
}

Launch float_gemv(Gemm p, bool many_tokens) {
    p.splits = splits_for(p, many_tokens);
    // A matrix of few rows is read again, from the cache, for a few tokens each: one block cannot take all.
    constexpr int64_t kFewResults = 1 << 13, kFewProducts = 1 << 23;
    const int64_t results = p.tokens * rows_of(p);
    const bool is_plain = !p.gated && !p.experts.tiles && !p.experts.ids;
    const bool is_few = is_plain && p.splits > 8 && results <= kFewResults;
    const bool is_small = is_few && !many_tokens && results * p.shape.cols <= kFewProducts;
    if (is_few) {
        p.tile_tokens = is_small ? 1 : 4;
        p.tiles = int(ceil_div(p.tokens, p.tile_tokens));
    }
    const int tokens = std::min(p.tokens, p.tile_tokens), rows = is_small ? 1 : tokens == 1 ? 2 : 4;
    p.block_rows = kBlockTeams / p.splits * rows / (p.gated ? 2 : 1);
    const bool aligned =
        has_whole_units(p.shape) && (uintptr_t(p.x.data) | p.x.stride_bytes | p.x_head_bytes) % 16 == 0;
    const KernelHandle kernel =
        aligned ? with_format(p.shape.format,
                              [&]<class F>(F) { return gemv_kernel<F::value, true>(tokens, rows); })
                : gemv_kernel<int(kF32), false>(tokens, rows);
    const Blocks blocks = divide_grid(p);
    return launch_of(kernel, {blocks, kBlockThreads, 0, tokens == 1 && p.splits > 1}, p);
}

// A thread has fewer tokens the more columns its unit has.
template <int kFormat, int kAligned>
static Launch transposed_launch(const TransposedGemm& p) {
    constexpr int kUnitCols = 8 * kUnitBytesOfCodes / traits_of(Format(kFormat)).code_bits;
    constexpr int kTokens = std::min(kFewTileTokens, 64 / kUnitCols);
    const int64_t threads = p.heads * ceil_div(p.w.shape.cols, kUnitCols) * p.splits;
    return launch_of(p.x.rows == 1 ? handle_of<kernels::transposed_gemm<kFormat, kAligned, 1>>()
                                   : handle_of<kernels::transposed_gemm<kFormat, kAligned, kTokens>>(),
                     {{ceil_div(p.x.rows, kTokens), ceil_div(threads, kBlockThreads)}, kBlockThreads}, p);
}

Launch transposed_gemm(TransposedGemm p, bool many_tokens) {
    p.splits = many_tokens ? 1 : 16;
    if (!has_whole_units(p.w.shape)) return transposed_launch<int(kF32), false>(p);
    return with_format(p.w.shape.format, [&]<class F>(F) { return transposed_launch<F::value, true>(p); });
}

}  // namespace spillway
