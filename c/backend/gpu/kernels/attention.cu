// Attention in float32, for any width: a warp for each query. Scores are in units of log 2.
#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/block_tile.h"

namespace spillway {

constexpr int kAttentionThreads = 128;

// Each lane holds every 32nd column, N of them.
template <int N>
static __global__ __launch_bounds__(kAttentionThreads) void attend(const IN_PLACE Attention a) {
    const DependentLaunch dependency(a.order);
    dependency.await();
    const int lane = threadIdx.x % kWarpSize,
              query = blockIdx.x * (kAttentionThreads / kWarpSize) + threadIdx.x / kWarpSize;
    if (query >= a.rows * a.heads) return;
    const int row = a.first_row + query / a.heads, head = query % a.heads;
    const Span& span = a.batch[row].span;
    const Keys keys = keys_of(a, a.batch[row], row);
    const int first = blockIdx.z * chunk_keys(a, keys.count),
              end = min(keys.count, first + chunk_keys(a, keys.count));
    if (first >= end) return;
    float q[N], sums[N] = {}, top = -INFINITY, total = 0;
#pragma unroll
    for (int i = 0; i < N; i++) {
        const int col = lane + i * kWarpSize;
        q[i] = col < a.key_cols ? row_of(a.q, row)[head * a.key_cols + col] * (a.scale * kLog2E) : 0;
    }
    for (int k = first; k < end; k++) {
        const Format format = k < keys.in_window ? Format::f32 : a.keys.format;
        const uint8_t *key = key_row(a, a.keys, span, keys, row, head / a.group, k),
                      *value = key_row(a, a.values, span, keys, row, head / a.group, k);
        float score = 0;
#pragma unroll
        for (int i = 0; i < N; i++) {
            const int col = lane + i * kWarpSize;
            if (col < a.key_cols) score = fmaf(q[i], cached_value(key, format, col), score);
        }
        score = warp_sum(score);
        const float higher = fmaxf(top, score), keep = exp2f(top - higher), share = exp2f(score - higher);
        total = fmaf(total, keep, share);
        top = higher;
#pragma unroll
        for (int i = 0; i < N; i++) {
            const int col = lane + i * kWarpSize;
            if (col < a.value_cols) sums[i] = fmaf(share, cached_value(value, format, col), sums[i] * keep);
        }
    }
    float* y = a.partials ? partial_of(a, row, head, blockIdx.z) : row_of(a.y, row) + head * a.value_cols;
    const float scale = a.partials ? 1 : 1 / (total + (a.sinks ? exp2f(a.sinks[head] * kLog2E - top) : 0));
#pragma unroll
    for (int i = 0; i < N; i++) {
        const int col = lane + i * kWarpSize;
        if (col < a.value_cols) y[col] = sums[i] * scale;
    }
    if (a.partials && lane == 0) {
        y[a.value_cols] = top;
        y[a.value_cols + 1] = total;
    }
}

Launch float_attention(const Attention& a) {
    constexpr int kNarrow = 4;
    const int64_t blocks = ceil_div(int64_t(a.rows) * a.heads, kAttentionThreads / kWarpSize);
    return launch_of(a.key_cols <= kNarrow * kWarpSize ? attend<kNarrow> : attend<kMaxKeyWidth / kWarpSize>,
                     {blocks_of(blocks, 1, a.partials ? kMaxChunks : 1), kAttentionThreads}, a);
}

// A thread for each column of a query. Lane c of each warp weighs chunk c.
static __global__ __launch_bounds__(kAttentionThreads) void merge(const IN_PLACE Attention a) {
    static_assert(kMaxChunks == kWarpSize);
    __shared__ float shares[kMaxChunks];
    const DependentLaunch dependency(a.order);
    const int row = a.first_row + blockIdx.z, head = blockIdx.y, lane = threadIdx.x % kWarpSize;
    const int count = keys_of(a, a.batch[row], row).count,
              chunks = (count + chunk_keys(a, count) - 1) / chunk_keys(a, count);
    const int col = blockIdx.x * kAttentionThreads + threadIdx.x, stride = partial_floats(a.value_cols);
    const float* partials = partial_of(a, row, head, 0);
    const float sink = a.sinks ? a.sinks[head] * kLog2E : -INFINITY;
    const int position = position_of(a.batch[row], row);
    const uint pair = uint(col - a.rotation.first_col) / 2;
    const float2 turned =
        pair < a.rotation.frequencies.size()
            ? cosine_and_sine(a.backwards ? -position : position, a.rotation.frequencies.data()[pair])
            : float2{};
    dependency.await();
    float values[kMaxChunks];
#pragma unroll
    for (int c = 0; c < kMaxChunks; c++)
        values[c] = c < chunks && col < a.value_cols ? partials[c * stride + col] : 0;
    const float* tail = partials + min(lane, chunks - 1) * stride + a.value_cols;
    const float top = warp_max(tail[0]), share = lane < chunks ? exp2f(tail[0] - top) : 0;
    const float total = warp_sum(share * tail[1]) + exp2f(sink - top);
    if (threadIdx.x < kWarpSize) shares[lane] = share / total;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int c = 0; c < kMaxChunks; c++) sum = fmaf(values[c], shares[c], sum);
    const float partner = exchange(sum, 1);
    if (pair < a.rotation.frequencies.size())
        sum = sum * turned.x + (col % 2 ? partner : -partner) * turned.y;
    if (col >= a.value_cols) return;
    row_of(a.y, row)[head * a.value_cols + col] = sum;
    store_staged(a.staged, row, head * a.value_cols + col, sum);
}

Launch merge_chunks(const Attention& a) {
    return launch_of(
        merge,
        {blocks_of(ceil_div(a.value_cols, kAttentionThreads), a.heads, a.rows), kAttentionThreads, 0, true},
        a);
}

}  // namespace spillway
