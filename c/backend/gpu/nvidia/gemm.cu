// The tiles for BF16 tokens.
#include "backend/gpu/nvidia/gemm.h"

namespace spillway {

int gemm_tile_tokens(int64_t tokens, int64_t weight_rows, int multiprocessors) {
    for (const int tile_tokens : {kManyTokens, kSomeTokens})
        if (2 * tokens > tile_tokens &&
            fills(ceil_div(tokens, tile_tokens) * ceil_div(weight_rows, 128), multiprocessors))
            return tile_tokens;
    return kFewTokens;
}

// A stage is as short as a word of scales lets it be, but in small tiles a whole block of FP8.
template <class Codec, int kTokens, int kFragments = 1, int kThreads = 256,
          int kSharedBytes = kMostSharedBytes>
static Launch launch_shape(Gemm& p) {
    constexpr bool kIsLong = has_nibbles(Codec::kFormat) || kHasExponents<Codec> ||
                             (Codec::kFormat == Format::fp8 && kTokens < kManyTokens && kFragments == 1);
    return launch_tiles<
        TileShape<Codec, false, kTokens, kFragments, kThreads, kIsLong ? 128 : 64, kSharedBytes>>(p);
}

// With long stages, tall tiles of many tokens need Hopper's shared memory. A multiprocessor holds only one of
// those, so with few columns its tensor cores would mostly wait for the tile's start and its stores.
Launch tensor_gemm(Gemm p, const TensorCores& cores) {
    constexpr int kFewCols = 1024;
    const bool is_tall = fills_with_tall_tiles(p, cores.multiprocessors) &&
                         (p.shape.cols > kFewCols || p.tile_tokens == kFewTokens);
    return with_tensor_codec(p.shape.format, [&]<class Codec>(Codec) {
        if (p.tile_tokens == kFewTokens)
            return is_tall ? launch_shape<Codec, kFewTokens, 2>(p) : launch_shape<Codec, kFewTokens>(p);
        if (p.tile_tokens == kSomeTokens) return launch_shape<Codec, kSomeTokens>(p);
        if constexpr (has_nibbles(Codec::kFormat) || kHasExponents<Codec>) {
            if (is_tall && cores.has_warpgroups)
                return launch_shape<Codec, kManyTokens, 1, 512, kHopperSharedBytes>(p);
        } else {
            if (is_tall) return launch_shape<Codec, kManyTokens, 1, 512>(p);
        }
        return launch_shape<Codec, kManyTokens>(p);
    });
}

}  // namespace spillway
