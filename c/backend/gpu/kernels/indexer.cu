#include "backend/gpu/kernels/indexer.h"
#include "backend/gpu/kernels/warp.h"

namespace spillway {

constexpr int kScoreThreads = 128, kSelectThreads = 512;

// A thread for each key.
static __global__ __launch_bounds__(kScoreThreads) void score(const IN_PLACE Indexing a) {
    constexpr int kHeads = 8;  // that share a load of the key
    const DependentLaunch dependency(a.order);
    dependency.await();
    const int row = a.first_row + blockIdx.x, count = visible_keys(a, row);
    const int heads = int(a.op.weights.cols), width = int(a.op.keys.width);
    if (count <= a.op.selection.top_k) return;
    for (int k = blockIdx.y * kScoreThreads + threadIdx.x; k < count; k += gridDim.y * kScoreThreads) {
        const uint8_t* key = cached_row(a.op.keys, a.batch[row].span, 0, k);
        float sum = 0;
        for (int first = 0; first < heads; first += kHeads) {
            float dots[kHeads] = {};
            for (int col = 0; col < width; col++) {
                const float value = cached_value(key, a.op.keys.format, col);
#pragma unroll
                for (int h = 0; h < kHeads; h++)
                    dots[h] =
                        fmaf(row_of(a.op.q, row)[min(first + h, heads - 1) * width + col], value, dots[h]);
            }
#pragma unroll
            for (int h = 0; h < kHeads; h++)
                if (first + h < heads)
                    sum = fmaf(row_of(a.op.weights, row)[first + h], dots[h] < 0 ? 0 : dots[h], sum);
        }
        scores_of(a, row)[k] = sum;
    }
}

Launch float_scores(const Indexing& a) {
    return launch_of(score, {blocks_of(a.rows, parts_of_row(a, 256)), kScoreThreads}, a);
}

// Orders as the score does, with -0 the same as +0.
DEVICE uint merit_of(float score) {
    const uint bits = __float_as_uint(score + 0.0f);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

// use(key, its merit) for four keys at `first`, and at each `step` from there.
template <class Use>
DEVICE void for_merits(const float* scores, int first, int end, int step, const Use& use) {
    in_batches(
        first, end, step, [&](int k) { return *reinterpret_cast<const float4*>(scores + k); },
        [&](int k, float4 v) {
            const float four[] = {v.x, v.y, v.z, v.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (k + i < end) use(k + i, merit_of(four[i]));
        });
}

struct Bar {  // all merits above it are chosen, and the first `ties` that equal it
    uint merit;
    int ties;
};

// A radix selection: each pass counts the next 11 bits of the merits that match the bar so far.
DEVICE Bar find_bar(const float* scores, int count, int top_k) {
    constexpr int kThreadBins = 4, kBins = kThreadBins * kSelectThreads;
    __shared__ int bins[kBins];
    __shared__ Bar found;
    Bar bar = {0, top_k};
    for (int known = 32; known > 0;) {
        const int shift = max(known - 11, 0), high = kBins - 1 - kThreadBins * threadIdx.x;
        for (int i = 0; i < kThreadBins; i++) bins[high - i] = 0;
        __syncthreads();
        for_merits(scores, 4 * threadIdx.x, count, 4 * kSelectThreads, [&](int, uint merit) {
            const uint offset = (merit - bar.merit) >> shift;
            if (offset < 1U << (known - shift)) atomicAdd(bins + offset, 1);
        });
        __syncthreads();
        int mine = 0;
        for (int i = 0; i < kThreadBins; i++) mine += bins[high - i];
        int above = block_exclusive_scan(mine);
        for (int bin = high; bin > high - kThreadBins; above += bins[bin--])
            if (above < bar.ties && above + bins[bin] >= bar.ties)
                found = {bar.merit | uint(bin) << shift, bar.ties - above};
        __syncthreads();
        bar = found;
        known = shift;
    }
    return bar;
}

// To keep the order, each thread then takes a run of neighbouring keys.
static __global__ __launch_bounds__(kSelectThreads) void select(const IN_PLACE Indexing a) {
    const DependentLaunch dependency(a.order);
    const int row = a.first_row + blockIdx.x, count = visible_keys(a, row), top_k = int(a.op.selection.top_k);
    int32_t* const chosen = a.op.selection.rows + int64_t(row) * top_k;
    const float* scores = scores_of(a, row);
    dependency.await();
    if (count <= top_k) {
        for (int k = threadIdx.x; k < count; k += kSelectThreads) chosen[k] = k;
        return;
    }
    const Bar bar = find_bar(scores, count, top_k);
    const int run = (count + 4 * kSelectThreads - 1) / (4 * kSelectThreads) * 4, first = threadIdx.x * run;
    const int end = min(count, first + run);
    int above = 0, ties = 0;
    for_merits(scores, first, end, 4, [&](int, uint merit) {
        above += merit > bar.merit;
        ties += merit == bar.merit;
    });
    above = block_exclusive_scan(above);
    ties = block_exclusive_scan(ties);
    for_merits(scores, first, end, 4, [&](int k, uint merit) {
        if (merit > bar.merit || (merit == bar.merit && ties < bar.ties))
            chosen[above + min(ties, bar.ties)] = k;
        above += merit > bar.merit;
        ties += merit == bar.merit;
    });
}

Launch select_best(const Indexing& a) { return launch_of(select, {blocks_of(a.rows), kSelectThreads}, a); }

}  // namespace spillway
