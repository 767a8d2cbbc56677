// Products for a few tokens at a time, which the tensor cores take at the price of one. Warps split the
// columns of 16 rows between them. A block asks for its first weights before it waits for its inputs, so
// memory stays busy while the small kernels before it run.
//
// Weights go in as they are unpacked: too small, and without their scales. The inputs are made larger
// instead, and each step's sums are scaled. The four lanes of an MXFP4 row have four scales, so each meets
// the inputs in its own two columns of B and zeros in the others, which leaves room for two tokens.
#include "backend/gpu/nvidia/codecs.h"

namespace spillway {

constexpr int kWarps = 8, kBatchSteps = 4;
constexpr int kGrowth = 96;  // leaves inputs room up to 2^31

template <class Codec>
struct Inputs {  // of a batch, in a warp's share of the shared memory
    static constexpr int kStepBytes = 8 * Codec::kLaneCols, kBytes = kBatchSteps * kStepBytes;
    static constexpr int kStrideBytes = kBytes + (Codec::kLaneCols == 8 ? 64 : 16);  // spreads the banks
};

template <class Codec>
DEVICE void fetch_inputs(uint8_t* to, const Products& p, const Share& s, int first_step, int steps) {
    using I = Inputs<Codec>;
    const auto for_pieces = [&](const auto& body) {
#pragma unroll 1
        for (int token = 0; token < s.count; token++)
#pragma unroll
            for (int i = 0, at = threadIdx.x % kTeam * 16; i < I::kBytes; i += kTeam * 16, at += kTeam * 16)
                if (at < min(steps, +kBatchSteps) * I::kStepBytes)
                    body(to + token * I::kStrideBytes + at, token, at);
    };
    __syncwarp();
    for_pieces([&](uint8_t* piece, int token, int at) {
        start_cached_copy(piece, input_row(p, s, token) + first_step * I::kStepBytes + at);
    });
    commit_copies();
    await_copies<0>();
    if (Codec::kShrink > 0)
        for_pieces([](uint8_t* piece, int, int) {
            const auto grow = [](uint pair) {
                return multiply_bf16_pairs(pair, powers_of_two(127 + kGrowth));
            };
            uint4& v = *reinterpret_cast<uint4*>(piece);
            v = {grow(v.x), grow(v.y), grow(v.z), grow(v.w)};
        });
    __syncwarp();
}

template <class Codec>
DEVICE void multiply_step(float (&sums)[4], const Packed (&w)[2], const uint8_t* x, bool meets_inputs) {
    float part[4] = {};
    uint4 b = {};
#pragma unroll
    for (int i = 0; i < Codec::kLaneCols / 8; i++) {
        if (meets_inputs) b = reinterpret_cast<const uint4*>(x)[i];
        uint a[4];
        unpack<Codec>(a, w, 2 * i);
        mma_bf16(Codec::kShrink > 0 ? part : sums, a, b.x, b.y);
        unpack<Codec>(a, w, 2 * i + 1);
        mma_bf16(Codec::kShrink > 0 ? part : sums, a, b.z, b.w);
    }
#pragma unroll
    for (int i = 0; i < (Codec::kShrink > 0 ? 4 : 0); i++)
        sums[i] = fmaf(part[i],
                       Codec::kFormat == Format::fp8 ? uintBitsToFloat(w[i / 2].scale) : e8m0(w[i / 2].scale),
                       sums[i]);
}

// The sums of the warp's batches: every `splits`-th, from its own.
template <class Codec>
DEVICE void multiply_batches(float (&sums)[4], const Products& p, const Share& s, WeightRow (&rows)[2],
                             int split, const TakeTurn& turn) {
    using I = Inputs<Codec>;
    constexpr bool kByLane = Codec::kFormat == Format::mxfp4;
    const int g = threadIdx.x % kTeam / 4, q = threadIdx.x % 4, steps = p.cols / (4 * Codec::kLaneCols),
              stride = p.splits * kBatchSteps;
    uint8_t* const inputs =
        shared_memory() + threadIdx.x / kTeam * min(p.tokens, p.tile_tokens) * I::kStrideBytes;
    const uint8_t* x =
        inputs + min(kByLane ? g % 2 : g, s.count - 1) * I::kStrideBytes + q * 2 * Codec::kLaneCols;
    for (WeightRow& row : rows) row = at_step<Codec>(row, split * kBatchSteps);
    bool is_first = true;
#pragma unroll 1
    for (int first = split * kBatchSteps; first < steps; first += stride, is_first = false) {
        Packed w[kBatchSteps][2];
#pragma unroll
        for (int i = 0; i < 2 * kBatchSteps; i++)
            if (first + i / 2 < steps) w[i / 2][i % 2] = load_step<Codec, true>(rows[i % 2], i / 2);
#pragma unroll 1
        for (int ahead = (is_first ? 1 : max(p.lead, 1)) * stride;
             ahead <= p.lead * stride && first + ahead + q % 2 * 2 < steps; ahead += stride)
            prefetch((q < 2 ? rows[0].codes : rows[1].codes) + ahead * 64 + q % 2 * 128);
        if (is_first) turn.await();
        fetch_inputs<Codec>(inputs, p, s, first, steps - first);
#pragma unroll
        for (int i = 0; i < kBatchSteps; i++) {
            if (first + i >= steps) break;
            multiply_step<Codec>(sums, w[i], x + i * I::kStepBytes, !kByLane || g / 2 == q);
        }
        for (WeightRow& row : rows) row = at_step<Codec>(row, stride);
    }
#pragma unroll
    for (float& sum : sums)
        sum = (kByLane ? team_sum(sum, 4) : sum) * e8m0(127 + max(Codec::kShrink - kGrowth, 0));
}

template <class Codec>
static __global__ __launch_bounds__(kWarps* kTeam, 3) void multiply_rows(const IN_PLACE Products p) {
    __shared__ float4 partials[kWarps][kTeam];
    const TakeTurn turn(p.turn);
    if (p.experts.are_fresh) turn.await();
    const Share s = locate(p);
    if (s.count == 0) return;
    const int warp = threadIdx.x / kTeam, lane = threadIdx.x % kTeam, split = warp & (p.splits - 1);
    const int first_row = s.first_row + (warp >> __popc(p.splits - 1)) * (p.gated ? 8 : 16);
    WeightRow rows[2];
    find_rows<Codec>(rows, p, s, first_row);
    float sums[4] = {};
    multiply_batches<Codec>(sums, p, s, rows, split, turn);

    partials[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (split > 0) return;
#pragma unroll 1
    for (int other = 1; other < p.splits; other++) {
        const float4 more = partials[warp + other][lane];
        sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int token = lane % 4 * 2 + i, row = first_row + lane / 4;
        if (token >= s.count) return;
        store_result(p, s, token, row,
                     p.gated ? QuickActivation(p.activation)(sums[i], sums[2 + i]) : sums[i]);
        if (!p.gated) store_result(p, s, token, row + 8, sums[2 + i]);
    }
}

Staging tensor_staging(const Weight& w, bool many_tokens) {
    if (w.format != Format::bf16 && w.format != Format::fp8 && w.format != Format::mxfp4) return {};
    const int lane_cols = with_tensor_codec(w.format, []<class Codec>(Codec) { return Codec::kLaneCols; });
    if (w.cols % std::max(64, 4 * lane_cols) != 0) return {};
    return {lane_cols, w.format == Format::mxfp4, many_tokens};
}

Launch tensor_row_products(Products p) {
    const int64_t batches = ceil_div(code_bytes(p.format, p.cols), 64 * kBatchSteps);
    p.splits = kWarps;  // and fewer if that would leave many of them idle
    while (8 * batches < 7 * round_up(batches, p.splits)) p.splits /= 2;
    p.block_rows = kWarps / p.splits * (p.gated ? 8 : 16);
    p.lead = 1;
    const dim3 blocks = divide_grid(p);
    return with_tensor_codec(p.format, [&]<class Codec>(Codec) {
        const int shared_bytes = kWarps * std::min(p.tokens, p.tile_tokens) * Inputs<Codec>::kStrideBytes;
        return launch_of(multiply_rows<Codec>, {blocks, kWarps * kTeam, shared_bytes}, p);
    });
}

}  // namespace spillway
