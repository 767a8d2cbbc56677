// Matmuls for a few tokens at a time, which the tensor cores take at the price of one. Warps split the
// columns of 16 rows between them, and each streams its share through a ring in shared memory. It fills the
// ring before it waits for its inputs, so memory stays busy while the small kernels before it run.
//
// Weights go in as they are unpacked: too small, and without any scale that is not a power of two. The inputs
// are staged larger instead, and each step's sums are scaled. Where that takes several scales, the lanes of
// each meet the inputs in their own columns of B and zeros in the others, which leaves room for fewer tokens.
#include <bit>

#include "backend/gpu/nvidia/codecs.h"

namespace spillway {

constexpr int kWarps = 8, kRingSlots = 3;
constexpr int kBusyWarps = 3200;  // as many as the largest cards hold at once
constexpr int kFewBlocks = 64;    // whose rings cannot keep the memory busy
constexpr int kLineBytes = 128;   // of each row in a slot: two steps

// How many scales a step's sums take.
template <class Codec>
constexpr int kSumScales = kHasExponents<Codec> ? 1 : Codec::kStepScales;

// A slot has 16 lines of weights, their scales word by word, and the same columns of each token. In odd rows
// and tokens, 16-byte pieces trade places so that neighbours use other banks.
template <class Codec>
struct Stage {
    static constexpr int kScalesAt = 16 * kLineBytes, kScaleBytes = Codec::scale_offset(2);
    static constexpr int kInputsAt = kScalesAt + 16 * kScaleBytes, kTokenBytes = 16 * Codec::kLaneCols;
    static constexpr int kWeightSwap = 64, kInputSwap = Codec::kLaneCols == 8 ? 64 : 16;

    static constexpr int bytes(const Gemm& p) {
        return kInputsAt + std::min(p.tokens, p.tile_tokens) * kTokenBytes;
    }
};

template <class Codec>
struct Feeder {  // a lane's share of the copies
    using S = Stage<Codec>;
    const uint8_t *codes[4], *scales, *first_token;

    __device__ Feeder(const Gemm& p, const BlockTile& s, int first_row) {
        const int lane = threadIdx.x % kWarpSize;
        const auto row = [&](int i) {
            return weight_row(p, s, p.gated && i >= 8, first_row + (p.gated ? i % 8 : i));
        };
#pragma unroll
        for (int i = 0; i < 4; i++) codes[i] = row(4 * i + lane / 8).codes + lane % 8 * 16;
        scales = row(lane % 16).scales + lane / 16 * 4;
        first_token = input_row(p, s, 0);
    }

    __device__ void fetch_weights(uint8_t* slot, uint line) const {
        const int lane = threadIdx.x % kWarpSize;
#pragma unroll
        for (int i = 0; i < 4; i++)
            start_copy_once(slot + i * 4 * kLineBytes + (lane * 16 ^ lane / 8 % 2 * S::kWeightSwap),
                            codes[i] + line * kLineBytes);
#pragma unroll
        for (int at = 0; at < S::kScaleBytes; at += 8)
            if (lane < 4 * S::kScaleBytes)
                start_cached_copy<4>(slot + S::kScalesAt + 16 * at + lane * 4,
                                     scales + line * S::kScaleBytes + at);
    }

    // Asks for every `step`-th line from `first` on. Eight lanes share a row, and take those in turn.
    __device__ void prefetch_weights(int first, int step, int lines) const {
        const int own = threadIdx.x % 8;
        ROLLED for (int line = first + own * step; line < lines; line += 8 * step) {
            UNROLLED (i, 4) prefetch(codes[i] + line * kLineBytes);
        }
    }

    __device__ void fetch_inputs(uint8_t* slot, uint line, const Gemm& p, const BlockTile& s) const {
        const uint at = threadIdx.x % kWarpSize * 16;
        if (at >= S::kTokenBytes) return;
        start_cached_copy<16>(slot + S::kInputsAt + at, first_token + line * S::kTokenBytes + at);
#pragma unroll 1
        for (int token = 1; token < s.count; token++)
            start_cached_copy<16>(
                slot + S::kInputsAt + token * S::kTokenBytes + (at ^ token % 2 * S::kInputSwap),
                input_row(p, s, token) + line * S::kTokenBytes + at);
    }
};

template <class Codec>
DEVICE float scale_value(uint stored) {
    if (Codec::kFormat == Format::fp8) return uintBitsToFloat(stored);
    return kHasBf16Scales<Codec> ? bf16(stored) : 1;
}

// The weights read too small, and the inputs too large.
template <class Codec>
DEVICE float sum_unit() {
    return e8m0(127 + (kHasExponents<Codec> ? kExponentUnitBits : Codec::kShrink)) /
           staged_growth(Codec::kLaneCols);
}

// Adds a step of 16 rows to the sums of each eight tokens. inputs(group, i) are the lane's i-th eight
// columns. With several `kScales`, a group has sums for each, which take only the lanes that have that scale.
template <class Codec, int kGroups, int kScales, class Inputs>
DEVICE void multiply_step(float (*sums)[4], const Packed (&w)[2], const Inputs& inputs) {
    constexpr int kScaleLanes = 4 / kScales;
    float parts[kGroups * kScales][4] = {};
    UNROLLED (i, Codec::kLaneCols / 8) {
        uint first[4], second[4];
        unpack<Codec>(first, w, 2 * i);
        unpack<Codec>(second, w, 2 * i + 1);
        UNROLLED (n, kGroups * kScales) {
            const uint4 b = threadIdx.x % 4 / kScaleLanes == n % kScales ? inputs(n / kScales, i) : uint4{};
            mma_bf16(parts[n], first, b.x, b.y);
            mma_bf16(parts[n], second, b.z, b.w);
        }
    }
    UNROLLED (scale, kScales)
        UNROLLED (half, 2) {
            uint stored = w[half].scale;
            if (kScales > 1)
                stored = __shfl_sync(0xffffffff, stored, lane_index() / 4 * 4 + scale * kScaleLanes);
            UNROLLED (i, 2 * kGroups) {
                const int n = i / 2 * kScales + scale, at = 2 * half + i % 2;
                sums[n][at] = fmaf(parts[n][at], scale_value<Codec>(stored), sums[n][at]);
            }
        }
}

// Adds the splits of a fragment, which lie `stride` apart, and stores the lane's results.
DEVICE void store_fragment(const Gemm& p, const BlockTile& s, int first_token, int first_row,
                           const float4* splits, int stride) {
    const int lane = threadIdx.x % kWarpSize;
    float4 sums = splits[lane];
    ROLLED for (int other = 1; other < p.splits; other++) {
        const float4 more = splits[other * stride + lane];
        sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
    }
    first_token += lane % 4 * 2;
    ROLLED for (int token = first_token; token < min(s.count, first_token + 2); token++) {
        const float upper = token % 2 ? sums.y : sums.x, lower = token % 2 ? sums.w : sums.z;
        store_result(p, s, token, first_row + lane / 4,
                     p.gated ? QuickActivation(p.activation)(upper, lower) : upper);
        if (!p.gated) store_result(p, s, token, first_row + lane / 4 + 8, lower);
    }
}

// Where the lane's first columns lie among a slot's inputs. It is pinned, or the compiler would work it out
// again for each load, behind a branch.
template <class Codec>
DEVICE uint own_inputs_at() {
    using S = Stage<Codec>;
    const int token = lane_index() / 4 % (kFewTileTokens / kSumScales<Codec>);
    uint at = token * S::kTokenBytes + token % 2 * S::kInputSwap + threadIdx.x % 4 * 2 * Codec::kLaneCols;
    pin(at);
    return at;
}

template <class Codec>
DEVICE void multiply_slot(float (&sums)[4], const uint8_t* slot, int tokens, uint own_inputs) {
    using S = Stage<Codec>;
    constexpr int kTokens = kFewTileTokens / kSumScales<Codec>;
    const int g = threadIdx.x % kWarpSize / 4, q = threadIdx.x % 4;
    uint4 b = {};
#pragma unroll
    for (int step = 0; step < 2; step++) {
        Packed w[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = g + half * 8;
            w[half].codes = *reinterpret_cast<const uint4*>(slot + row * kLineBytes +
                                                            ((step * 64 + q * 16) ^ g % 2 * S::kWeightSwap));
            const uint at = Codec::scale_offset(step) + lane_scale_offset<Codec>();
            w[half].scale = load_scale<Codec>(slot + S::kScalesAt + at / 4 * 64 + row * 4 + at % 4);
        }
        multiply_step<Codec, 1, 1>(&sums, w, [&](int, int i) {
            const int at = step * 8 * Codec::kLaneCols + i * 16, swapped = at & S::kInputSwap;
            if (g % kTokens < tokens && (kSumScales<Codec> == 1 || g / kTokens == 2 * q / kTokens))
                b = *reinterpret_cast<const uint4*>(slot + S::kInputsAt + (own_inputs ^ swapped) +
                                                    (at - swapped));
            return b;
        });
    }
}

// The sums of the warp's lines: every `splits`-th, from its own.
template <class Codec>
DEVICE void multiply_lines(float (&sums)[4], uint8_t* ring, const Gemm& p, const BlockTile& s, int first_row,
                           const DependentLaunch& dependency) {
    const Feeder<Codec> feeder(p, s, first_row);
    const uint blocks = gridDim.x * gridDim.y * gridDim.z;
    const bool is_early = dependency.waits && !p.experts.are_fresh && blocks <= kBusyWarps / kWarps;
    const int slot_bytes = Stage<Codec>::bytes(p), lines = p.shape.cols / (8 * Codec::kLaneCols),
              split = threadIdx.x / kWarpSize & (p.splits - 1);
#pragma unroll 1
    for (int i = 0; i < kRingSlots && split + i * p.splits < lines; i++) {
        const int line = split + i * p.splits;
        if (is_early) {  // a full queue would slow the kernels before
            commit_copies();
            await_copies<0>();
        }
        feeder.fetch_weights(ring + i * slot_bytes, line);
    }
    if (blocks <= kFewBlocks) feeder.prefetch_weights(split + kRingSlots * p.splits, p.splits, lines);
    dependency.await();
#pragma unroll 1
    for (int i = 0; i < kRingSlots && split + i * p.splits < lines; i++) {
        const int line = split + i * p.splits;
        feeder.fetch_inputs(ring + i * slot_bytes, line, p, s);
    }
    commit_copies();
    await_copies<0>();
    const uint own_inputs = own_inputs_at<Codec>();
#pragma unroll 1
    for (int i = 0, line = split; line < lines; line += p.splits) {
        uint8_t* const slot = ring + i * slot_bytes;
        i = i + 1 == kRingSlots ? 0 : i + 1;
        await_copies<kRingSlots - 1>();
        __syncwarp();
        multiply_slot<Codec>(sums, slot, s.count, own_inputs);
        __syncwarp();
        if (const int next = line + kRingSlots * p.splits; next < lines) {
            feeder.fetch_weights(slot, next);
            feeder.fetch_inputs(slot, next, p, s);
        }
        commit_copies();
    }
#pragma unroll
    for (float& sum : sums) {
        if (1 < kSumScales<Codec>) sum += exchange(sum, 2);
        if (2 < kSumScales<Codec>) sum += exchange(sum, 1);
        sum *= sum_unit<Codec>();
    }
}

template <class Codec>
static __global__ __launch_bounds__(kWarps* kWarpSize, 4) void multiply_rows(const IN_PLACE Gemm p) {
    const DependentLaunch dependency(p.order);
    if (p.experts.are_fresh) dependency.await();
    const BlockTile s = locate(p);
    if (s.count == 0) return;
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize,
              ring_bytes = kRingSlots * Stage<Codec>::bytes(p);
    const int first_row = s.first_row + (warp >> __popc(p.splits - 1)) * (p.gated ? 8 : 16);
    uint8_t* const ring = shared_memory() + warp * ring_bytes;
    float sums[4] = {};
    multiply_lines<Codec>(sums, ring, p, s, first_row, dependency);

    reinterpret_cast<float4*>(ring)[lane] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if ((warp & (p.splits - 1)) == 0)
        store_fragment(p, s, 0, first_row, reinterpret_cast<const float4*>(ring), ring_bytes / 16);
}

// As multiply_rows, to the bit, for a batch of many sequences. A warp takes two fragments of rows and several
// groups of eight tokens, so that both are read less often, and loads them straight into its registers.
template <class Codec, int kGroups>
static __global__ __launch_bounds__(kWarps* kWarpSize, 2 < kGroups * kSumScales<Codec>
                                                           ? 1
                                                           : 2) void multiply_batch(const IN_PLACE Gemm p) {
    constexpr int kScales = kSumScales<Codec>;
    constexpr int kFragments = 2 * kGroups, kVectors = Codec::kLaneCols / 8;  // of a lane's inputs in a step
    __shared__ float4 partials[kWarps][kFragments][kWarpSize];
    const DependentLaunch dependency(p.order);
    dependency.await();
    const BlockTile s = locate(p);
    if (s.count == 0) return;
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize, split = warp & (p.splits - 1);
    const int fragment_rows = p.gated ? 8 : 16,
              first_row = s.first_row + (warp >> __popc(p.splits - 1)) * 2 * fragment_rows;
    WeightRow rows[4];
    const uint4* x[kGroups];
    UNROLLED (i, 4)
        rows[i] = weight_row(p, s, p.gated && i % 2, first_row + (p.gated ? i / 2 : i) * 8 + lane / 4);
    UNROLLED (group, kGroups)
        x[group] =
            reinterpret_cast<const uint4*>(input_row(p, s, 8 * group + lane / 4)) + lane % 4 * kVectors;
    // Nibbles take long to unpack, so each lane asks ahead for the lines of one of the warp's rows.
    const uint8_t* const own_row =
        (lane % 4 < 2 ? (lane % 2 ? rows[1] : rows[0]) : (lane % 2 ? rows[3] : rows[2])).codes;
    const uint lines = p.shape.row_bytes / kLineBytes;
    const auto ask_for = [&](uint line) {
        if (has_nibbles(Codec::kFormat) && line < lines) prefetch(own_row + line * kLineBytes);
    };
    ask_for(split + p.splits);
    float sums[kFragments * kScales][4] = {};
    ROLLED for (uint line = split; line < lines; line += p.splits) {
        ask_for(line + 2 * p.splits);
        Packed w[2][2][2];  // by step, fragment and half
        uint4 inputs[2][kGroups][kVectors];
        UNROLLED (i, 4)
            UNROLLED (step, 2) {
                const uvec4 v = load_once(rows[i].codes + line * kLineBytes + step * 64 + lane % 4 * 16);
                const uint scale_at = Codec::kStepScales == 1
                                          ? Codec::scale_offset(2 * line)
                                          : Codec::scale_offset(2 * line + step) + lane_scale_offset<Codec>();
                w[step][i / 2][i % 2] = {{v.x, v.y, v.z, v.w}, load_scale<Codec>(rows[i].scales + scale_at)};
            }
        UNROLLED (step, 2)
            UNROLLED (i, kGroups * kVectors)
                inputs[step][i / kVectors][i % kVectors] =
                    x[i / kVectors][(2 * line + step) * 4 * kVectors + i % kVectors];
        UNROLLED (step, 2)
            UNROLLED (f, 2)
                multiply_step<Codec, kGroups, kScales>(
                    sums + f * kGroups * kScales, w[step][f],
                    [&](int group, int i) { return inputs[step][group][i]; });
    }
    UNROLLED (i, kFragments) {
        const auto total = [&](int at) {  // in the order of multiply_lines
            const auto of = [&](int scale) { return sums[i * kScales + scale % kScales][at]; };
            return (kScales == 4   ? (of(0) + of(2)) + (of(1) + of(3))
                    : kScales == 2 ? of(0) + of(1)
                                   : of(0)) *
                   sum_unit<Codec>();
        };
        partials[warp][i][lane] = {total(0), total(1), total(2), total(3)};
    }
    __syncthreads();
    ROLLED for (int i = split; i < kFragments; i += p.splits)
        store_fragment(p, s, i % kGroups * 8, first_row + i / kGroups * fragment_rows,
                       partials[warp - split][i], kFragments * kWarpSize);
}

Staging tensor_staging(const Weight& w, bool many_tokens) {
    if (w.format == Format::f32 || w.format == Format::f16) return {};
    if (code_bytes(w.format, w.cols) % kLineBytes != 0 || w.cols % 2 != 0) return {};
    return with_tensor_codec(w.format, [&]<class Codec>(Codec) {
        const int lane_cols =
            Codec::kLaneCols / (many_tokens && kHasBf16Scales<Codec> ? 4 : 1);  // see StageRing
        return Staging{kAsBf16, w.format == Format::mxfp4, lane_cols, many_tokens};
    });
}

// Warps want long runs of lines, but a small matrix must still be spread over the whole device.
static int splits_for(const Gemm& p) {
    constexpr int64_t kLongRun = 6;
    const int64_t lines = p.shape.row_bytes / kLineBytes, rows = rows_of(p);
    const bool is_routed = p.experts.ids || p.experts.tiles;
    int splits = kWarps;
    while (splits > 1 && lines < splits * (is_routed || rows / 16 * splits > kBusyWarps ? kLongRun : 1))
        splits /= 2;
    return std::max(splits, is_routed && lines >= kLongRun ? 2 : 1);
}

// The most tokens that the ring takes, and multiply_batch. A line of nibbles needs twice the inputs.
template <class Codec>
constexpr int kRingTokens = has_nibbles(Codec::kFormat) ? 2 : kFewTileTokens / kSumScales<Codec>;
template <class Codec>
constexpr int kBatchTokens = has_nibbles(Codec::kFormat) ? 16 : 32;

int gemv_tile_tokens(Format format, int64_t tokens) {
    return with_tensor_codec(format, [&]<class Codec>(Codec) {
        if (tokens <= kRingTokens<Codec>) return kRingTokens<Codec>;
        return std::clamp(int(std::bit_ceil(uint64_t(tokens))), kFewTileTokens, kBatchTokens<Codec>);
    });
}

Launch tensor_gemv(Gemm p) {
    p.splits = splits_for(p);
    return with_tensor_codec(p.shape.format, [&]<class Codec>(Codec) {
        constexpr int kMostGroups = kBatchTokens<Codec> / kFewTileTokens;
        const bool is_batch = p.tile_tokens > kRingTokens<Codec>;
        p.block_rows = kWarps / p.splits * (p.gated ? 8 : 16) * (is_batch ? 2 : 1);
        const Blocks blocks = divide_grid(p);
        if (is_batch)
            return launch_of(
                handle_of(p.tile_tokens == kBatchTokens<Codec> ? multiply_batch<Codec, kMostGroups>
                                                               : multiply_batch<Codec, kMostGroups / 2>),
                {blocks, kWarps * kWarpSize}, p);
        return launch_of(handle_of(multiply_rows<Codec>),
                         {blocks, kWarps * kWarpSize, kWarps * kRingSlots * Stage<Codec>::bytes(p), true}, p);
    });
}

}  // namespace spillway
