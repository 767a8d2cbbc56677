// The indexer's scores on tensor cores. A warp keeps all the heads of one row's query in registers, and
// loads keys straight into B fragments: each lane takes 16 bytes in turn, and the query is ordered to match.
#include "backend/gpu/kernels/device.h"
#include "backend/gpu/launch/launches.h"

namespace spillway {

constexpr int kIndexerWarps = 4, kKeyCols = 128, kGroupKeys = 16;

// With many rows, a block's warps take neighbouring ones, and find each other's keys in the L1 cache.
template <int kHeadTiles>
static __global__ __launch_bounds__(kIndexerWarps* kWarpSize) void score(const IN_PLACE Indexing a) {
    const DependentLaunch dependency(a.order);
    const int lane = threadIdx.x % kWarpSize, warp = blockIdx.x * kIndexerWarps + threadIdx.x / kWarpSize;
    const int parts = gridDim.x * kIndexerWarps / a.rows, part = warp / a.rows,
              row = a.first_row + warp % a.rows;
    const ScoredKeys scored = scored_keys(a, row);
    const int count = scored.count, heads = a.weights.cols;
    if (part >= parts || count <= a.selection.top_k || part * kGroupKeys >= count) return;
    float* const scores = scores_of(a, row);
    dependency.await();
    uint q[kHeadTiles][kKeyCols / 16][4];
    float weights[kHeadTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * kHeadTiles; i++) {
        const int head = i * 8 + lane / 4;
        const auto* values =
            reinterpret_cast<const float4*>(row_of(a.q, row) + min(head, heads - 1) * kKeyCols) +
            lane % 4 * 2;
        weights[i / 2][i % 2] = head_weight(a, row, head);
#pragma unroll
        for (int k = 0; k < kKeyCols / 16; k++) {
            const float4 v = values[k / 2 * 8 + k % 2];
            q[i / 2][k][i % 2] = f16_pair(v.x, v.y);
            q[i / 2][k][2 + i % 2] = f16_pair(v.z, v.w);
        }
    }
#pragma unroll 1
    for (int first = part * kGroupKeys; first < count; first += parts * kGroupKeys) {
        uint4 keys[2][kKeyCols / 32];
#pragma unroll
        for (int n = 0; n < 2; n++) {
            const uint8_t* key = scored_key(a, a.batch[row], scored, row, first + 8 * n + lane / 4);
#pragma unroll
            for (int i = 0; i < kKeyCols / 32; i++)
                keys[n][i] = reinterpret_cast<const uint4*>(key)[4 * i + lane % 4];
        }
#pragma unroll
        for (int n = 0; n < 2; n++) {
            float dots[kHeadTiles][4] = {}, sums[2] = {};
#pragma unroll
            for (int i = 0; i < kKeyCols / 16 * kHeadTiles; i++) {
                const int k = i / kHeadTiles;
                const uint4& b = keys[n][k / 2];
                mma_f16(dots[i % kHeadTiles], q[i % kHeadTiles][k], k % 2 ? b.z : b.x, k % 2 ? b.w : b.y);
            }
#pragma unroll
            for (int i = 0; i < 4 * kHeadTiles; i++)
                sums[i % 2] = fmaf(weights[i / 4][i / 2 % 2], fmaxf(dots[i / 4][i % 4], 0), sums[i % 2]);
#pragma unroll
            for (int mask = 4; mask < kWarpSize; mask *= 2) {
                sums[0] += exchange(sums[0], mask);
                sums[1] += exchange(sums[1], mask);
            }
            const int key = first + 8 * n + 2 * lane;  // a row has room for an even count
            if (lane < 4 && key < count) *reinterpret_cast<float2*>(scores + key) = {sums[0], sums[1]};
        }
    }
}

Launch tensor_scores(const Indexing& a) {
    const int64_t warps = a.rows * ceil_div(1024, a.rows);
    return launch_of(handle_of(a.weights.cols <= 16   ? score<1>
                               : a.weights.cols <= 32 ? score<2>
                                                      : score<4>),
                     {{ceil_div(warps, kIndexerWarps)}, kIndexerWarps * kWarpSize}, a);
}

}  // namespace spillway
