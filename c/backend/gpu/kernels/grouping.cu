// A counting sort of (token, expert) pairs by one block. The order within an expert varies from run to run,
// which changes no result.
#include "backend/gpu/kernels/gemm.h"
#include "backend/gpu/kernels/warp.h"

namespace spillway {

constexpr int kGroupingThreads = 1024, kThreadExperts = kMaxExperts / kGroupingThreads;

static __global__ __launch_bounds__(kGroupingThreads) void group(const IN_PLACE Grouping a) {
    __shared__ int counts[kMaxExperts];  // and later each expert's next number
    const DependentLaunch dependency(a.order);
    int* const mine = counts + threadIdx.x * kThreadExperts;
    for (int i = 0; i < kThreadExperts; i++) mine[i] = 0;
    __syncthreads();
    dependency.await();
    const auto id_of = [&](int pair) { return a.ids[pair]; };
    in_batches(threadIdx.x, a.pairs, kGroupingThreads, id_of, [&](int, int id) {
        if (id >= 0) atomicAdd(counts + id, 1);
    });
    __syncthreads();

    int pairs = 0, tiles = 0;
    for (int i = 0; i < kThreadExperts; i++) {
        pairs += mine[i];
        tiles += (mine[i] + a.tile_tokens - 1) / a.tile_tokens;
    }
    int number = block_exclusive_scan(pairs), tile = block_exclusive_scan(tiles);
    for (int i = 0; i < kThreadExperts; i++) {
        const uint8_t* slot = a.slots + (threadIdx.x * kThreadExperts + i) * a.slot_bytes;
        const int count = mine[i];
        for (int done = 0; done < count; done += a.tile_tokens)
            a.tiles[tile++] = {slot, number + done, min(a.tile_tokens, count - done)};
        mine[i] = number;
        number += count;
    }
    for (int i = block_sum(tiles) + threadIdx.x; i < a.tile_count; i += kGroupingThreads) a.tiles[i] = {};

    in_batches(threadIdx.x, a.pairs, kGroupingThreads, id_of, [&](int pair, int id) {
        const int at = id < 0 ? -1 : atomicAdd(counts + id, 1);
        a.number_of[pair] = at;
        if (id >= 0) a.token_of[at] = pair / a.top_k;
    });
}

Launch group_pairs(const Grouping& grouping) {
    return launch_of(group, {blocks_of(1), kGroupingThreads}, grouping);
}

}  // namespace spillway
