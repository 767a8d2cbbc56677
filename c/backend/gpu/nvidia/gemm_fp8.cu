// The tiles for FP8 tokens, which take compute capability 8.9 or more.
#include "backend/gpu/nvidia/gemm.h"

namespace spillway {

static __device__ TensorCores cores_of_code = {0, kHasFp8Cores, kHasWarpgroups};

// The answer is read from the device, since it depends on which of the compiled architectures the card runs.
TensorCores ask_tensor_cores() {
    TensorCores cores;
    return cudaMemcpyFromSymbol(&cores, cores_of_code, sizeof cores) == cudaSuccess ? cores : TensorCores{};
}

template <class Codec, int kTokens, int kFragments = 1, int kThreads = 256,
          int kSharedBytes = kMostSharedBytes>
static Launch launch_shape(Gemm& p) {
    return launch_tiles<TileShape<Codec, true, kTokens, kFragments, kThreads, kBlockSide, kSharedBytes>>(p);
}

template <class Codec>
static Launch launch_codec(Gemm& p, const TensorCores& cores) {
    const bool is_tall = fills_with_tall_tiles(p, cores.multiprocessors);
    if (p.tile_tokens == kFewTokens)
        return is_tall ? launch_shape<Codec, kFewTokens, 2>(p) : launch_shape<Codec, kFewTokens>(p);
    if (p.tile_tokens == kSomeTokens) return launch_shape<Codec, kSomeTokens>(p);
    if (is_tall && cores.has_warpgroups)
        return launch_shape<Codec, kManyTokens, 1, 512, kHopperSharedBytes>(p);
    return launch_shape<Codec, kManyTokens>(p);
}

Launch tensor_gemm_fp8(Gemm p, const TensorCores& cores) {
    return p.shape.format == Format::fp8 ? launch_codec<Fp8Codec>(p, cores)
                                         : launch_codec<Mxfp4Codec>(p, cores);
}

}  // namespace spillway
