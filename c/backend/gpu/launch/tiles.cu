// The kernels on fragments. A build that has nvidia/ needs only the one for quants.
#include "backend/gpu/launch/launches.h"

#include "backend/gpu/kernels/quant_tile_gemm.comp"
#if !SPILLWAY_NVIDIA
#include "backend/gpu/kernels/tile_attention.comp"
#include "backend/gpu/kernels/tile_gemm.comp"
#include "backend/gpu/kernels/tile_scores.comp"
#endif

namespace spillway {

static Launch launch_tiles(const KernelHandle& kernel, Gemm& p) {
    p.block_rows = p.gated ? kGemmTileRows / 2 : kGemmTileRows;
    const Blocks blocks = divide_grid(p);
    return launch_of(kernel, {blocks, kEightWaves}, p);
}

Launch quant_tile_gemm(Gemm p) {
    const KernelHandle kernel = p.tile_tokens == kLargeTileTokens
                                    ? handle_of<kernels::quant_tile_gemm<0, kLargeTileTokens>>()
                                    : handle_of<kernels::quant_tile_gemm<0, kSmallTileTokens>>();
    return launch_tiles(narrowed(kernel, 0, common_format(p)), p);
}

#if !SPILLWAY_NVIDIA
// A row's scales are whole words, and a fragment's rows lie in one block.
bool fragments_can_multiply(const Weight& w) {
    return w.format != kF32 && w.cols % kBlockSide == 0 &&
           (w.format != kFp8 || (w.phase % 16 == 0 && !w.has_row_scales));
}

Launch tile_gemm(Gemm p) {
    const KernelHandle kernel =
        with_format_among<kF16, kBf16, kMxfp4, kFp8, kQ8, kQ4, kMxfp8>(p.shape.format, [&]<class F>(F) {
            return p.tile_tokens == kLargeTileTokens
                       ? handle_of<kernels::tile_gemm<F::value, kLargeTileTokens>>()
                       : handle_of<kernels::tile_gemm<F::value, kSmallTileTokens>>();
        });
    return launch_tiles(kernel, p);
}

Launch tile_attention(Attention a) {
    const KernelHandle kernel = a.key_cols == 64    ? handle_of<kernels::tile_attention<64>>()
                                : a.key_cols == 128 ? handle_of<kernels::tile_attention<128>>()
                                : a.key_cols == 256 ? handle_of<kernels::tile_attention<256>>()
                                : a.key_cols == 512 ? handle_of<kernels::tile_attention<512>>()
                                                    : handle_of<kernels::tile_attention<576>>();
    const Blocks blocks = divide_queries(a, a.key_cols >= 512 ? 32 : a.key_cols > 128 ? 64 : 128);
    return launch_of(kernel, {blocks, kEightWaves}, a);
}

Launch tile_scores(const Indexing& a) {
    return launch_of(
        a.weights.cols <= 32 ? handle_of<kernels::tile_scores<32>>() : handle_of<kernels::tile_scores<64>>(),
        {{a.rows, ceil_div(256, a.rows)}, kEightWaves}, a);
}
#endif

}  // namespace spillway
