// Gemm for many tokens in BF16. The two halves of a block take turns: while one unpacks its weights, the
// other has the tensor cores.
#include "backend/gpu/nvidia/tiles.h"

namespace spillway {

constexpr int kFewTokens = 32, kSomeTokens = 64, kManyTokens = 128;

// An FP8 scale is split. Its exponent, up to what still fits beside 2^120, goes into the weights, which that
// leaves exact; the rest goes into the sums.
DEVICE uint exponent_of(uint scale) { return min(scale >> 23 & 255, 134U); }

DEVICE float rest_of(uint scale) {
    return exponent_of(scale) == 0 ? 1 : uintBitsToFloat(scale) * e8m0(254 - exponent_of(scale));
}

// MXFP4's weights are left this many powers of two too small, so that one factor holds any scale up to 2^33.
constexpr uint kNibbleUnitBits = 32;

// A level times a BF16 scale has too many bits for one BF16, so it takes two terms: the rounded product, and
// what `is_rest` of it.
template <class Codec>
DEVICE void unpack_scaled(uint (&a)[4], const Packed (&rows)[2], int k, bool is_rest) {
    constexpr bool kIsFp8 = Codec::kFormat == Format::fp8;
    unpack<Codec>(a, rows, k);
    UNROLLED (i, kHasBf16Scales<Codec> ? 4 : 0) {
        const uint scales = rows[i % 2].scale * 0x10001;
        a[i] = fma_bf16_pairs(a[i], scales, is_rest ? multiply_bf16_pairs(a[i], scales ^ kSignBits) : 0);
    }
    UNROLLED (i, Codec::kShrink > 0 ? 4 : 0) {
        const uint exponent = kIsFp8 ? exponent_of(rows[i % 2].scale) : rows[i % 2].scale,
                   grown = min(exponent + Codec::kShrink - (kIsFp8 ? 0 : kNibbleUnitBits), 255U);
        a[i] = multiply_bf16_pairs(a[i], exponent == 0 ? 0 : powers_of_two(grown));
    }
}

// Of a stage, for each 16 columns.
template <class S>
using TileWeights = uint[S::kCols / 16][S::kFragments][4];

// Starts sums += a x^T, for the first `count` tokens at least.
template <class S>
DEVICE void start_multiplying(TileSums<S>& sums, TileWeights<S>& a, const uint8_t* tokens,
                              [[maybe_unused]] int count) {
#ifdef SPILLWAY_WARPGROUPS
    const uint64_t matrix = swizzled_matrix(tokens);
    wgmma_begin();
    UNROLLED (k, S::kCols / 16)
        UNROLLED (f, S::kFragments)
            warpgroup_mma_bf16(sums[f], a[k][f], matrix + k / 4 * S::kAtomBytes / 16 + k % 4 * 2);
    wgmma_commit();
#else
    constexpr int kTogether = S::kTokens / 32;  // eights of tokens between two branches
    UNROLLED (quarter, 4) {
        if (8 * kTogether * quarter >= count) break;
        UNROLLED (i, kTogether * S::kCols / 32) {
            const int n = kTogether * quarter + i % kTogether, k = i / kTogether * 2;
            const uint4 b = load_matrices(tokens + k / 4 * S::kAtomBytes + (n * 8 + lane_index() % 8) * 128 +
                                          ((k % 4 * 2 + lane_index() / 8) ^ lane_index() % 8) * 16);
            UNROLLED (f, S::kFragments) mma_bf16(sums[f][n], a[k][f], b.x, b.y);
            UNROLLED (f, S::kFragments) mma_bf16(sums[f][n], a[k + 1][f], b.z, b.w);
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

// A row's sums are kept in units of the rest of its present scale, so that they need no second set of
// registers. Scales that are powers of two have no rest.
template <class S>
DEVICE void change_unit(TileSums<S>& sums, int row, float& unit, float next) {
    if (next == unit) return;
    const float ratio = quick_divide(unit, next);
    unit = next;
    UNROLLED (i, S::kTokens / 4) sums[row / 2][i / 2][row % 2 * 2 + i % 2] *= ratio;
}

template <class S>
DEVICE void unpack_stage(TileWeights<S>& a, TileSums<S>& sums, float (&units)[S::kLaneRows],
                         const StageRing<S>& ring, bool is_rest) {
    using Codec = typename S::Codec;
    UNROLLED (step, S::kSteps)
        UNROLLED (f, S::kFragments) {
            const Packed w[] = {ring.read(step, 2 * f), ring.read(step, 2 * f + 1)};
            UNROLLED (k, S::kStepCols / 16) {
                uint(&fragment)[4] = a[step * S::kStepCols / 16 + k][f];
                unpack_scaled<Codec>(fragment, w, k, is_rest);
                UNROLLED (i, 4) pin(fragment[i]);
            }
            UNROLLED (i, Codec::kFormat == Format::fp8 && step == 0 ? 2 : 0)
                change_unit<S>(sums, 2 * f + i, units[2 * f + i], rest_of(w[i].scale));
        }
}

// Afterwards all have the tokens of this stage, and have left the one before.
DEVICE void meet_block() {
#ifdef SPILLWAY_WARPGROUPS
    publish_shared();
#endif
    meet_anywhere();
}

template <class S>
static __global__ __launch_bounds__(S::kThreads,
                                    S::kBlocksAtOnce) void multiply_tiles(const IN_PLACE Gemm p) {
    const DependentLaunch dependency(p.order);
    if (p.experts.tiles || p.experts.ids) dependency.await();
    const BlockTile s = locate(p);
    if (s.count == 0) return;
    StageRing<S> ring(p, s, dependency);
    TileSums<S> sums = {};
    float units[S::kLaneRows];
    UNROLLED (i, S::kLaneRows)
        units[i] = S::Codec::kFormat == Format::mxfp4 ? e8m0(127 + kNibbleUnitBits) : 1;
    const bool leads = threadIdx.x < S::kThreads / 2;
    ROLLED for (int stage = 0; stage < ring.stages; stage++) {
        constexpr int kTerms = kHasBf16Scales<typename S::Codec> ? 2 : 1;
        ring.await();
        if (!leads) meet_block();
        UNROLLED (term, kTerms) {
            TileWeights<S> a;
            unpack_stage<S>(a, sums, units, ring, term > 0);
            if (leads && term == 0) meet_block();
            start_multiplying<S>(sums, a, ring.tokens_in(ring.slot), s.count);
            if (term == kTerms - 1) ring.advance(stage);
            await_sums<S>(sums);
        }
    }
    UNROLLED (i, S::kLaneRows) change_unit<S>(sums, i, units[i], 1);
    store_results<S>(p, s, sums);
}

// Larger tiles read less for their arithmetic, as long as there are enough of them for most of the device.
static bool fills(int64_t blocks, int multiprocessors) { return 10 * blocks >= 7 * multiprocessors; }

int gemm_tile_tokens(int64_t tokens, int64_t weight_rows, int multiprocessors) {
    for (const int tile_tokens : {kManyTokens, kSomeTokens})
        if (2 * tokens > tile_tokens &&
            fills(ceil_div(tokens, tile_tokens) * ceil_div(weight_rows, 128), multiprocessors))
            return tile_tokens;
    return kFewTokens;
}

// A stage is as short as it can be, but in small tiles a whole block of FP8.
template <class Codec, int kTokens, int kFragments = 1, int kThreads = 256>
static Launch launch_shape(Gemm& p) {
    constexpr bool kIsLong = has_nibbles(Codec::kFormat) ||
                             (Codec::kFormat == Format::fp8 && kTokens < kManyTokens && kFragments == 1);
    using S = TileShape<Codec, kTokens, kFragments, kThreads, kIsLong ? 128 : 64>;
    static_assert(S::kStages >= 2);
    p.block_rows = S::kRows / (p.gated ? 2 : 1);
    const Blocks blocks = divide_grid(p);
    return launch_of(handle_of(multiply_tiles<S>),
                     {blocks, kThreads, S::kStages * (S::kTokenBytes + S::kWeightBytes)}, p);
}

// Tall tiles have 256 rows. With few tokens they wait for the weights, so there must be many; with many
// tokens, nibbles would leave room for too few stages.
Launch tensor_gemm(Gemm p, int multiprocessors) {
    const int64_t tall_blocks = p.tiles * (rows_of(p) / 256);
    return with_tensor_codec(p.shape.format, [&]<class Codec>(Codec) {
        if (p.tile_tokens == kFewTokens)
            return fills(tall_blocks, 8 * multiprocessors) ? launch_shape<Codec, kFewTokens, 2>(p)
                                                           : launch_shape<Codec, kFewTokens>(p);
        if (p.tile_tokens == kSomeTokens) return launch_shape<Codec, kSomeTokens>(p);
        if constexpr (!has_nibbles(Codec::kFormat))
            if (fills(tall_blocks, multiprocessors)) return launch_shape<Codec, kManyTokens, 1, 512>(p);
        return launch_shape<Codec, kManyTokens>(p);
    });
}

}  // namespace spillway
