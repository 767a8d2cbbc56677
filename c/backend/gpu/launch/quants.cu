// The matmuls of quants, but for those on fragments. CUDA and HIP choose the decoder as a kernel runs.
#include <bit>

#include "backend/gpu/launch/launches.h"

#include "backend/gpu/kernels/quant_gemv.comp"
#include "backend/gpu/kernels/quant_row_sums.comp"

namespace spillway {

static_assert(kQuantSplits == kQuantLanes && kSlotAlignBytes == 256);

template <int kIsInt8, int kTileTokens>
static KernelHandle gemv_kernel(const Gemm& p) {
    return std::min(p.tokens, p.tile_tokens) == 1 ? handle_of<kernels::quant_gemv<0, kIsInt8, 1>>()
                                                  : handle_of<kernels::quant_gemv<0, kIsInt8, kTileTokens>>();
}

// A gated block needs a whole group of rows. Other blocks are small, so that a short matrix still has many.
Launch quant_gemv(Gemm p, bool is_int8, bool follows_cpu) {
    constexpr int kSmallBlockThreads = 128, kLeastSplits = kSmallBlockThreads / kGroupCols;
    const int groups = p.shape.cols / kGroupCols;
    p.splits = follows_cpu ? kQuantSplits
                           : std::clamp(int(std::bit_floor(unsigned(groups))), kLeastSplits, kQuantSplits);
    p.block_rows = p.gated ? kGroupCols : kSmallBlockThreads / p.splits;
    const KernelHandle kernel =
        is_int8 ? gemv_kernel<true, kOrderedTileTokens>(p) : gemv_kernel<false, kFewTileTokens>(p);
    const Blocks blocks = divide_grid(p);
    return launch_of(narrowed(kernel, 0, int(p.shape.format)), {blocks, p.block_rows * p.splits}, p);
}

Launch quant_row_sums(const QuantRowSums& p) {
    const int64_t threads = int64_t(p.heads) * (p.w.shape.cols / kGroupCols) * p.splits;
    return launch_of(narrowed(handle_of<kernels::quant_row_sums<0>>(), 0, int(p.w.shape.format)),
                     {{p.y.rows, ceil_div(threads, kRowSumThreads)}, kRowSumThreads}, p);
}

}  // namespace spillway
