// The matmuls of quants, but for those on fragments.
#include <bit>

#include "backend/gpu/launch/launches.h"

#include "backend/gpu/kernels/quant_gemv.comp"
#include "backend/gpu/kernels/quant_row_sums.comp"

namespace spillway {

static_assert(kQuantSplits == kQuantLanes && kSlotAlignBytes == 256);

constexpr int kSmallBlockThreads = 128, kLeastSplits = 8, kMostSplits = 32;

// CUDA and HIP choose the decoder as a kernel runs, which triples the instructions for a single token. So
// that case alone has a kernel for each format.
static KernelHandle gemv_kernel(const Gemm& p, bool is_int8) {
    const int tokens = std::min(p.tokens, p.tile_tokens);
    if (is_int8 && tokens > kOrderedTileTokens)
        return handle_of<kernels::quant_gemv<0, true, kFewTileTokens>>();
    if (tokens > 1)
        return is_int8 ? handle_of<kernels::quant_gemv<0, true, kOrderedTileTokens>>()
                       : handle_of<kernels::quant_gemv<0, false, kFewTileTokens>>();
    if (!is_int8) return handle_of<kernels::quant_gemv<0, false, 1>>();
    switch (common_format(p)) {
#define KERNEL_OF(name, number, ...) \
    case number: return handle_of<kernels::quant_gemv<number, true, 1>>();
        QUANTS(KERNEL_OF)
#undef KERNEL_OF
        default: return handle_of<kernels::quant_gemv<0, true, 1>>();
    }
}

// The fewest splits that fill a large GPU, since each thread has a cost to start. The splits change a token's
// bits, so they must not depend on the number of tokens.
static int splits_for(const Gemm& p) {
    constexpr int64_t kWantedThreads = 1 << 18, kUsualExperts = 8;
    const int64_t rows = rows_of(p) * (p.experts.tiles || p.experts.ids ? kUsualExperts : 1);
    const auto splits = uint64_t(std::min<int64_t>(kWantedThreads / rows, p.shape.cols / kGroupCols));
    return std::clamp(int(std::bit_floor(splits)), kLeastSplits, p.gated ? kQuantSplits : kMostSplits);
}

// A gated block needs a whole group of rows. Other blocks are small, so that a short matrix still has many.
Launch quant_gemv(Gemm p, bool is_int8, bool follows_cpu) {
    p.splits = follows_cpu ? kQuantSplits : splits_for(p);
    p.block_rows = p.gated ? kGroupCols : kSmallBlockThreads / p.splits;
    const KernelHandle kernel = narrowed(gemv_kernel(p, is_int8), 0, common_format(p));
    const Blocks blocks = divide_grid(p);
    return launch_of(kernel, {blocks, p.block_rows * p.splits}, p);
}

Launch quant_row_sums(const QuantRowSums& p) {
    const int64_t threads = int64_t(p.heads) * (p.w.shape.cols / kGroupCols) * p.splits;
    return launch_of(narrowed(handle_of<kernels::quant_row_sums<0>>(), 0, int(p.w.shape.format)),
                     {{p.y.rows, ceil_div(threads, kRowSumThreads)}, kRowSumThreads}, p);
}

}  // namespace spillway
