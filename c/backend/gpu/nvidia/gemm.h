// Gemm for many tokens, which gemm.cu compiles for BF16 tokens and gemm_fp8.cu for FP8 ones. The two halves
// of a block take turns: while one unpacks its weights, the other has the tensor cores.
#pragma once

#include "backend/gpu/nvidia/tile_weights.h"

namespace spillway {

constexpr int kFewTokens = 32, kSomeTokens = 64, kManyTokens = 128;

// FP8 tokens have units too. Thread i brings that of token i.
template <class S>
DEVICE void apply_token_units(TileSums<S>& sums, float unit) {
    auto* const units = reinterpret_cast<float*>(shared_memory());
    __syncthreads();
    if (threadIdx.x < S::kTokens) units[threadIdx.x] = unit;
    __syncthreads();
    UNROLLED (n, S::kTokens / 8) {
        const float2 pair = reinterpret_cast<const float2*>(units)[4 * n + threadIdx.x % 4];
        UNROLLED (i, 4 * S::kFragments) sums[i / 4][n][i % 4] *= i % 2 ? pair.y : pair.x;
    }
}

template <class S>
static __global__ __launch_bounds__(S::kThreads,
                                    S::kBlocksAtOnce) void multiply_tiles(const IN_PLACE Gemm p) {
    if constexpr (S::kIsFp8 && !kHasFp8Cores) return;
    const DependentLaunch dependency(p.order);
    if (p.experts.tiles || p.experts.ids) dependency.await();
    const BlockTile s = locate(p);
    if (s.count == 0) return;
    StageRing<S> ring(p, s, dependency);
    const float token_unit =
        S::kIsFp8 ? *Floats(input_row(p, s, threadIdx.x) + p.x.stride_bytes - kUnitBytes) : 1;
    TileSums<S> sums = {};
    std::conditional_t<S::kIsFp8, Fp8Weights<S>, Bf16Weights<S>> weights;
    const bool leads = threadIdx.x < S::kThreads / 2;
    ROLLED for (int stage = 0; stage < ring.stages; stage++) {
        ring.await();
        if (!leads) meet_block();
        TileWeights<S> a;
        weights.unpack_stage(a, sums, ring);
        UNROLLED (i, 4 * S::kDepth * S::kFragments)
            pin(a[i / 4 / S::kFragments][i / 4 % S::kFragments][i % 4]);
        if (leads) meet_block();
        UNROLLED (run, S::kRuns) {
            weights.begin_run(sums, run);
            start_multiplying<S>(sums, a, ring.tokens_in(ring.slot), run, s.count);
            if (run == S::kRuns - 1) ring.advance(stage);
            await_sums<S>(sums);
        }
    }
    UNROLLED (i, S::kLaneRows) weights.rows.change(sums, i, 1);
    if constexpr (S::kIsFp8) apply_token_units<S>(sums, token_unit);
    store_results<S>(p, s, sums);
}

// Larger tiles read less for their arithmetic, as long as there are enough of them for most of the device.
inline bool fills(int64_t blocks, int multiprocessors) { return 10 * blocks >= 7 * multiprocessors; }

// Tall tiles have 256 rows. With few tokens they wait for the weights, so there must be many.
inline bool fills_with_tall_tiles(const Gemm& p, int multiprocessors) {
    return fills(p.tiles * (rows_of(p) / 256), (p.tile_tokens == kFewTokens ? 8 : 1) * multiprocessors);
}

template <class S>
Launch launch_tiles(Gemm& p) {
    static_assert(S::kStages >= 2);
    p.block_rows = S::kRows / (p.gated ? 2 : 1);
    const Blocks blocks = divide_grid(p);
    return launch_of(handle_of(multiply_tiles<S>),
                     {blocks, S::kThreads, S::kStages * (S::kTokenBytes + S::kWeightBytes)}, p);
}

}  // namespace spillway
