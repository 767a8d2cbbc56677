// Fragments in registers times up to 128 *tokens* in shared memory: by warpgroups on Hopper, and else warp by
// warp. An atom has 128 bytes of each token, whose 16-byte pieces lie at piece ^ token % 8. The shape S has
// the format of the operands, and sizes as in TileShape.
#pragma once

#include "backend/gpu/kernels/device.h"

namespace spillway {

template <class S>
using TileSums = float[S::kFragments][S::kTokens / 8][4];

// For each 32 bytes of a token.
template <class S>
using TileWeights = uint[S::kDepth][S::kFragments][4];

// Starts sums += a x^T over one run, for the first `count` tokens at least.
template <class S>
DEVICE void start_multiplying(TileSums<S>& sums, TileWeights<S>& a, const uint8_t* tokens, int run,
                              [[maybe_unused]] int count) {
#ifdef SPILLWAY_WARPGROUPS
    const uint64_t matrix = swizzled_matrix(tokens);
    wgmma_begin();
    UNROLLED (i, S::kRunDepth * S::kFragments) {
        const int k = run * S::kRunDepth + i / S::kFragments, f = i % S::kFragments;
        warpgroup_mma<S::kOperands>(sums[f], a[k][f], matrix + k / 4 * S::kAtomBytes / 16 + k % 4 * 2);
    }
    wgmma_commit();
#else
    constexpr int kTogether = S::kTokens / 32;  // eights of tokens between two branches
    constexpr auto mma = S::kOperands == Format::fp8   ? mma_fp8
                         : S::kOperands == Format::f16 ? mma_f16
                                                       : mma_bf16;
    UNROLLED (quarter, 4) {
        if (8 * kTogether * quarter >= count) break;
        UNROLLED (i, kTogether * S::kRunDepth / 2) {
            const int n = kTogether * quarter + i % kTogether, k = run * S::kRunDepth + i / kTogether * 2;
            const uint4 b = load_matrices(tokens + k / 4 * S::kAtomBytes + (n * 8 + lane_index() % 8) * 128 +
                                          ((k % 4 * 2 + lane_index() / 8) ^ lane_index() % 8) * 16);
            UNROLLED (f, S::kFragments) mma(sums[f][n], a[k][f], b.x, b.y);
            UNROLLED (f, S::kFragments) mma(sums[f][n], a[k + 1][f], b.z, b.w);
        }
    }
#endif
}

template <class S>
DEVICE void await_sums([[maybe_unused]] TileSums<S>& sums) {
#ifdef SPILLWAY_WARPGROUPS
    wgmma_wait<0>();
    UNROLLED (f, S::kFragments)
        UNROLLED (i, S::kTokens / 2) pin(sums[f][i / 4][i % 4]);
#endif
}

// A barrier, after which every warp can multiply with what any other has written or awaited.
DEVICE void meet_block() {
#ifdef SPILLWAY_WARPGROUPS
    publish_shared();
#endif
    meet_anywhere();
}

}  // namespace spillway
