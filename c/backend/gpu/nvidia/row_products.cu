// Products for up to eight tokens at a time, which the tensor cores take at the price of one. Warps split the
// columns of 16 rows between them. A block asks for its first weights before it waits for its inputs, so
// memory stays busy while the small kernels before it run.
#include "backend/gpu/nvidia/codecs.h"

namespace spillway {

constexpr int kWarps = 8, kBatchSteps = 4;

// An FP8 scale is simply applied to the step's sums.
template <class Codec>
DEVICE void multiply_step(float (&sums)[4], const Packed (&w)[2], const uint8_t* x) {
    const auto factor = [&](int i) { return Codec::factor(Codec::kHasRest ? __float_as_uint(1) : w[i].scale); };
    const uint factors[] = {factor(0), factor(1)};
    float part[4] = {};
#pragma unroll
    for (int i = 0; i < Codec::kLaneCols / 8; i++) {
        const uint4 b = reinterpret_cast<const uint4*>(x)[i];
        uint a[4];
        unpack<Codec>(a, w, factors, 2 * i);
        mma_bf16(Codec::kHasRest ? part : sums, a, b.x, b.y);
        unpack<Codec>(a, w, factors, 2 * i + 1);
        mma_bf16(Codec::kHasRest ? part : sums, a, b.z, b.w);
    }
#pragma unroll
    for (int i = 0; i < 4 * Codec::kHasRest; i++) sums[i] = fmaf(part[i], uintBitsToFloat(w[i / 2].scale), sums[i]);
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
    const int first_row = s.first_row + (warp >> __popc(p.splits - 1)) * (p.gated ? 8 : 16);
    
    WeightRow rows[2];
    find_rows<Codec>(rows, p, s, first_row);
    const uint8_t* x = input_row(p, s, lane / 4) + lane % 4 * Codec::kLaneCols * 2;
    const auto skip = [&](uint batches) {
        for (WeightRow& row : rows) row = at_step<Codec>(row, batches * kBatchSteps);
        x += batches * kBatchSteps * kStepCols * 2;
    };
    skip(split);

    float sums[4] = {};
    bool has_waited = false;
#pragma unroll 1
    for (int left = p.cols / kStepCols - split * kBatchSteps; left > 0; left -= p.splits * kBatchSteps) {
        Packed w[kBatchSteps][2];
#pragma unroll
        for (int i = 0; i < 2 * kBatchSteps; i++)
            if (i / 2 < left) w[i / 2][i % 2] = load_step<Codec>(rows[i % 2], i / 2);
        if (!has_waited) turn.await();
        has_waited = true;
#pragma unroll
        for (int at = 0; at < kBatchSteps * kStepCols * 2; at += 128)  // or each step would wait for its own
            if (at < left * kStepCols * 2) prefetch_near(x + at + lane % 4 * (32 - Codec::kLaneCols * 2));
#pragma unroll
        for (int i = 0; i < kBatchSteps; i++) {
            if (i >= left) break;
            multiply_step<Codec>(sums, w[i], x + i * kStepCols * 2);
        }
        skip(p.splits);
    }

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
        store_result(p, s, token, row, p.gated ? QuickActivation(p.activation)(sums[i], sums[2 + i]) : sums[i]);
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
