// Products for up to eight tokens at a time, which the tensor cores take at the price of one. Warps split the
// columns of 16 rows between them. A block asks for its first weights before it waits for its inputs, so
// memory stays busy while the small kernels before it run.
#include "backend/gpu/nvidia/codecs.h"

namespace spillway {

constexpr int kWarps = 8, kBatchSteps = 4;

template <class Codec>
DEVICE void multiply_step(float (&sums)[4], const Packed (&w)[2], const uint8_t* x, bool has_token) {
    float part[4] = {};
#pragma unroll
    for (int i = 0; i < Codec::kLaneCols / 8; i++) {
        const uint4 b = has_token ? reinterpret_cast<const uint4*>(x)[i] : uint4{};
        uint a[4];
        unpack<Codec>(a, w, 2 * i);
        mma_bf16(part, a, b.x, b.y);
        unpack<Codec>(a, w, 2 * i + 1);
        mma_bf16(part, a, b.z, b.w);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (Codec::kHasRest)
            sums[i] = fmaf(part[i], Codec::rest(w[i / 2].scale), sums[i]);
        else
            sums[i] += part[i];
    }
}

template <class Codec>
static __global__ __launch_bounds__(kWarps* kTeam, 3) void multiply_rows(const IN_PLACE Products p) {
    __shared__ float4 partials[kWarps][kTeam];
    constexpr int kStepCols = 4 * Codec::kLaneCols;
    const TakeTurn turn(p.turn);
    if (p.experts.are_fresh) turn.await();
    const Share s = locate(p);
    if (s.count == 0) return;
    const int warp = threadIdx.x / kTeam, lane = threadIdx.x % kTeam, split = warp & (p.splits - 1);
    const int first_row = s.first_row + warp / p.splits * (p.gated ? 8 : 16), steps = p.cols / kStepCols;
    WeightRow rows[2];
    find_rows<Codec>(rows, p, s, first_row);

    // As soon as a step has been used, its registers are loaded again for the warp's next batch.
    Packed w[kBatchSteps][2] = {};
    const auto load = [&](int i, int step) {
        if (step < steps)
            w[i][0] = load_step<Codec>(rows[0], step), w[i][1] = load_step<Codec>(rows[1], step);
    };
#pragma unroll
    for (int i = 0; i < kBatchSteps; i++) load(i, split * kBatchSteps + i);
    const uint8_t* x = input_row(p, s, lane / 4) + lane % 4 * Codec::kLaneCols * 2;
    turn.await();
    float sums[4] = {};
#pragma unroll 1
    for (int first = split * kBatchSteps; first < steps; first += p.splits * kBatchSteps) {
#pragma unroll
        for (int i = 0; i < kBatchSteps; i++) {
            multiply_step<Codec>(sums, w[i], x + (first + i) * kStepCols * 2,
                                 lane / 4 < s.count && first + i < steps);
            load(i, first + p.splits * kBatchSteps + i);
        }
    }

    partials[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (split > 0) return;
    for (int other = 1; other < p.splits; other++) {
        const float4 more = partials[warp + other][lane];
        sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int token = lane % 4 * 2 + i, row = first_row + lane / 4;
        if (token >= s.count) return;
        store_result(p, s, token, row, p.gated ? activate(sums[i], sums[2 + i], p.activation) : sums[i]);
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
    const auto kernel = with_tensor_codec(p.format, []<class Codec>(Codec) { return multiply_rows<Codec>; });
    const dim3 blocks = divide_grid(p);
    return launch_of(kernel, {blocks, kWarps * kTeam}, p);
}

}  // namespace spillway
