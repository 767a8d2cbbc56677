// Gemm for many tokens: N of them by 256 rows of packed weights in a block. Weights go straight from
// memory to a warp's registers and are unpacked there; the tokens, which every warp needs, pass through
// shared memory in stages. Experts are one launch, since each tile names its own.
#include "backend/gpu/nvidia/codecs.h"

namespace spillway {

constexpr int kTileThreads = 256;
constexpr int kFragments = 2;  // of 16 rows, for each warp
constexpr int kAtomCols = 64;  // 128 bytes of a token, which is what is swizzled
constexpr int kFewTokens = 32, kManyTokens = 128;

template <class Codec, int N>
struct Stages {
    static constexpr int kStepCols = 4 * Codec::kLaneCols, kCols = std::max(kAtomCols, kStepCols);
    static constexpr int kSteps = kCols / kStepCols, kAtoms = kCols / kAtomCols;
    static constexpr int kAtomBytes = N * kAtomCols * 2, kBytes = kAtoms * kAtomBytes;
    static constexpr int kCount = kAtoms == 1 ? 4 : 3;  // within the 99 kB of a GeForce card
};

// A row's pointers are kept at the lane's part of a step, so that constant offsets reach the next ones.
// For FP8, whose scales cover two steps, that must be an even step unless i is 0.
template <class Codec>
DEVICE Packed load_step(const WeightRow& row, int i) {
    return {load_ahead(row.codes + i * 64), load_scale<Codec>(row.scales + Codec::scale_offset(i))};
}

template <class Codec>
DEVICE WeightRow at_step(const WeightRow& row, uint step) {
    return {row.codes + step * 64, row.scales + Codec::scale_offset(step)};
}

// The rows that a lane has of a fragment that starts at `first_row`. Gated, the lower half is up's.
template <class Codec>
DEVICE void find_rows(WeightRow (&rows)[2], const Gemm& p, const BlockTile& s, int first_row) {
    const int row = first_row + threadIdx.x % kWarpSize / 4;
    rows[0] = weight_row(p, s, false, row);
    rows[1] = weight_row(p, s, p.gated, p.gated ? row : row + 8);
    for (WeightRow& r : rows) {
        r.codes += threadIdx.x % 4 * 16;
        r.scales += lane_scale_offset<Codec>();
    }
}

// An FP8 scale is split. Its exponent, up to what still fits beside 2^120, goes into the weights, which that
// leaves exact; the rest goes into the sums.
DEVICE uint exponent_of(uint scale) { return min(scale >> 23 & 255, 134U); }

DEVICE float rest_of(uint scale) {
    return exponent_of(scale) == 0 ? 1 : uintBitsToFloat(scale) * e8m0(254 - exponent_of(scale));
}

// A level times a BF16 scale has too many bits for one BF16, so it takes two stages: the rounded product, and
// what `is_rest` of it.
template <class Codec>
DEVICE void unpack_scaled(uint (&a)[4], const Packed (&rows)[2], int k, bool is_rest) {
    unpack<Codec>(a, rows, k);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint scale = rows[i % 2].scale;
        if (const uint both = scale * 0x10001; kHasBf16Scales<Codec>)
            a[i] = fma_bf16_pairs(a[i], both, multiply_bf16_pairs(a[i], is_rest ? both ^ kSignBits : 0));
        if (Codec::kFormat == Format::mxfp4)
            a[i] = multiply_bf16_pairs(multiply_bf16_pairs(a[i], powers_of_two(127 + Codec::kShrink)),
                                       powers_of_two(scale));
        if (Codec::kFormat == Format::fp8)
            a[i] = multiply_bf16_pairs(
                a[i], exponent_of(scale) == 0 ? 0 : powers_of_two(exponent_of(scale) + Codec::kShrink));
    }
}

// sums += a x^T over one atom, for the first `tokens` at least.
template <int N>
DEVICE void multiply_atom(float (&sums)[kFragments][N / 8][4], uint (&a)[4][kFragments][4],
                          const uint8_t* atom, int tokens) {
#ifdef SPILLWAY_WARPGROUPS
#pragma unroll
    for (int i = 0; i < 16 * kFragments; i++) pin(a[i / 4 / kFragments][i / 4 % kFragments][i % 4]);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4 * kFragments; i++)
        warpgroup_mma_bf16(sums[i % kFragments], a[i / kFragments][i % kFragments],
                           swizzled_matrix(atom) + i / kFragments * 2);
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < kFragments * N / 2; i++) pin(sums[i / (N / 2)][i % (N / 2) / 4][i % 4]);
#else
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int first = 0; first < N / 8; first += 4) {
        if (8 * first >= tokens) break;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int n = first + i % 4, k = i / 4 * 2;
            const uint4 b =
                load_matrices(atom + (n * 8 + lane % 8) * 128 + ((2 * k + lane / 8) ^ lane % 8) * 16);
#pragma unroll
            for (int f = 0; f < kFragments; f++) mma_bf16(sums[f][n], a[k][f], b.x, b.y);
#pragma unroll
            for (int f = 0; f < kFragments; f++) mma_bf16(sums[f][n], a[k + 1][f], b.z, b.w);
        }
    }
#endif
}

// A row's sums are kept in units of the rest of its present scale, so that they need no second set of
// registers. Scales that are powers of two have no rest.
template <int N>
DEVICE void change_unit(float (&sums)[N / 8][4], int half, float& unit, float next) {
    if (next == unit) return;
    const float ratio = unit / next;
    unit = next;
#pragma unroll
    for (int i = 0; i < N / 4; i++) sums[i / 2][2 * half + i % 2] *= ratio;
}

// Eight lanes store a token's neighbouring results together.
template <int N>
DEVICE void store_fragment(const Gemm& p, const BlockTile& s, int first_row, const float (&sums)[N / 8][4]) {
    const int lane = threadIdx.x % kWarpSize, row = first_row + lane / 4, rows = p.matrices[s.matrix].rows;
    const auto stride_bytes = uint((p.gated ? p.staged.rows : p.matrices[s.matrix].y).stride_bytes);

    const int tokens = row < rows ? s.count - lane % 4 * 2 : 0;
    if (!p.gated) {
        uint8_t* const y = Address(result_row(p, s, lane % 4 * 2));
#pragma unroll
        for (int i = 0; i < N / 4; i++) {
            const int token = i / 2 * 8 + i % 2;
            float* to = reinterpret_cast<float*>(y + token * stride_bytes) + row;
            if (token < tokens) to[0] = sums[i / 2][i % 2];
            if (token < tokens && row + 8 < rows) to[8] = sums[i / 2][2 + i % 2];
        }
        return;
    }
    const QuickActivation quick(p.activation);
    uint8_t* const first = p.staged.rows.data + size_t(s.first + lane % 4 * 2) * stride_bytes +
                           2 * staged_column(p.staged.staging, row);
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
        const int token = i / 2 * 8 + i % 2;
        const auto h = uint16_t(bf16_pair(quick(sums[i / 2][i % 2], sums[i / 2][2 + i % 2]), 0));
        if (token < tokens) *reinterpret_cast<uint16_t*>(first + token * stride_bytes) = h;
    }
}

template <class Codec, int N>
static __global__ __launch_bounds__(kTileThreads,
                                    N == kFewTokens ? 2 : 1) void multiply_tiles(const IN_PLACE Gemm p) {
    using S = Stages<Codec, N>;
    const DependentLaunch dependency(p.order);
    dependency.await();
    const BlockTile s = locate(p);
    if (s.count == 0) return;
    const int fragment_rows = p.gated ? 8 : 16,
              first_row = s.first_row + threadIdx.x / kWarpSize * kFragments * fragment_rows;
    constexpr int kRepeats = kHasBf16Scales<Codec> ? 2 : 1;
    const int term_stages = p.shape.cols / S::kCols * kRepeats, stages = p.terms * term_stages;

    const uint8_t* x[N / 32];
#pragma unroll
    for (int i = 0; i < N / 32; i++) x[i] = input_row(p, s, i * 32 + threadIdx.x / 8) + threadIdx.x % 8 * 16;
    const auto buffer = [&](int stage) { return shared_memory() + stage % S::kCount * S::kBytes; };
    const auto fetch_tokens = [&](int stage) {
        uint8_t* to = buffer(stage) + threadIdx.x / 8 * 128 + (threadIdx.x ^ threadIdx.x / 8) % 8 * 16;
#pragma unroll
        for (int i = 0; i < S::kAtoms * N / 32; i++)
            if (stage < stages)
                start_copy(to + i * 32 * 128,
                           x[i % (N / 32)] + (stage / kRepeats * S::kAtoms + i / (N / 32)) * 128);
        commit_copies();
    };
    WeightRow rows[kFragments][2];
#pragma unroll
    for (int f = 0; f < kFragments; f++) find_rows<Codec>(rows[f], p, s, first_row + f * fragment_rows);
    Packed w[S::kSteps][kFragments][2];
    const auto fetch_weights = [&](int stage) {
#pragma unroll
        for (int i = 0; i < S::kSteps * kFragments * 2; i++) {
            const int step = i % S::kSteps, f = i / S::kSteps / 2, half = i / S::kSteps % 2;
            w[step][f][half] = load_step<Codec>(at_step<Codec>(rows[f][half], stage * S::kSteps), step);
        }
    };

    fetch_weights(0);
    for (int stage = 0; stage < S::kCount - 1; stage++) fetch_tokens(stage);
    float sums[kFragments][N / 8][4] = {};
    float units[kFragments][2] = {{1, 1}, {1, 1}};
#pragma unroll 1
    for (int stage = 0, weight_stage = 0; stage < stages; stage++) {
        uint a[S::kAtoms][4][kFragments][4];
#pragma unroll
        for (int i = 0; i < S::kCols / 16 * kFragments; i++) {
            const int k = i / kFragments, f = i % kFragments;
            unpack_scaled<Codec>(a[k / 4][k % 4][f], w[k * 16 / S::kStepCols][f], k % (S::kStepCols / 16),
                                 stage % kRepeats);
        }
        if constexpr (Codec::kFormat == Format::fp8) {
#pragma unroll
            for (int i = 0; i < 2 * kFragments; i++)
                change_unit<N>(sums[i / 2], i % 2, units[i / 2][i % 2], rest_of(w[0][i / 2][i % 2].scale));
        }
        weight_stage = weight_stage + 1 == term_stages ? 0 : weight_stage + 1;
        if (weight_stage % kRepeats == 0) fetch_weights(weight_stage / kRepeats);
        await_copies<S::kCount - 2>();
#ifdef SPILLWAY_WARPGROUPS
        publish_shared();
#endif
        __syncthreads();
        fetch_tokens(stage + S::kCount - 1);
#pragma unroll
        for (int atom = 0; atom < S::kAtoms; atom++)
            multiply_atom<N>(sums, a[atom], buffer(stage) + atom * S::kAtomBytes, s.count);
    }
#pragma unroll
    for (int f = 0; f < kFragments; f++) {
        if constexpr (Codec::kFormat == Format::fp8) {
            change_unit<N>(sums[f], 0, units[f][0], 1);
            change_unit<N>(sums[f], 1, units[f][1], 1);
        }
        store_fragment<N>(p, s, first_row + f * fragment_rows, sums[f]);
    }
}

int tensor_tile_tokens(const Staging& staging, int64_t usual_tokens) {
    if (!staging.tiled) return staging.few_tokens;
    return usual_tokens <= 3 * kFewTokens / 2 ? kFewTokens : kManyTokens;
}

template <class Codec, int N>
static Launch launch_tiles(Gemm& p) {
    const Blocks blocks = divide_grid(p);
    return launch_of(handle_of(multiply_tiles<Codec, N>),
                     {blocks, kTileThreads, Stages<Codec, N>::kCount * Stages<Codec, N>::kBytes}, p);
}

Launch tensor_gemm(Gemm p) {
    p.block_rows = kTileThreads / kWarpSize * kFragments * (p.gated ? 8 : 16);
    return with_tensor_codec(p.shape.format, [&]<class Codec>(Codec) {
        return p.tile_tokens == kFewTokens ? launch_tiles<Codec, kFewTokens>(p)
                                           : launch_tiles<Codec, kManyTokens>(p);
    });
}

}  // namespace spillway
