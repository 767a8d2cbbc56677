// A counting sort of (token, expert) pairs by one block. The order within an expert varies from run to run,
// which changes no result.
#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/gemm.h"

KERNEL_BEGIN(grouping, Grouping)
CONSTANT(0, int, kExperts);  // at most
CONST int kThreads = 512, kThreadExperts = kExperts / kThreads, kBatch = 8;
LAUNCH_BOUNDS(kThreads, 1);
BLOCK_SHARED(int, counts, kExperts);  // and later each expert's next number

// Counts each pair, and if it `numbers` them, notes where it falls.
DEVICE void count_pairs(bool numbers) {
    ROLLED for (int first = thread_index(); first < a.pairs; first += kBatch * kThreads) {
        int ids[kBatch];
        UNROLLED (b, kBatch) ids[b] = first + b * kThreads < a.pairs ? AT(a.ids, first + b * kThreads) : -1;
        UNROLLED (b, kBatch) {
            const int pair = first + b * kThreads, at = ids[b] < 0 ? -1 : ATOMIC_ADD(counts[ids[b]], 1);
            if (numbers && pair < a.pairs) AT(a.number_of, pair) = at;
            if (numbers && at >= 0) AT(a.token_of, at) = pair / a.top_k;
        }
    }
}

DEVICE void run() {
    const int first = thread_index() * kThreadExperts, end = first + kThreadExperts;
    for (int id = first; id < end; id++) counts[id] = 0;
    barrier();
    await_inputs();
    count_pairs(false);
    barrier();

    int pairs = 0, tiles = 0;
    for (int id = first; id < end; id++) {
        pairs += counts[id];
        tiles += (counts[id] + a.tile_tokens - 1) / a.tile_tokens;
    }
    int number = block_exclusive_scan(pairs), index = block_exclusive_scan(tiles);
    for (int id = first; id < end; id++) {
        const int count = counts[id];
        for (int done = 0; done < count; done += a.tile_tokens) {
            const Tile tile = {SLOT_IN(a.banks, id), number + done, min(a.tile_tokens, count - done)};
            AT(a.tiles, index) = tile;
            index++;
        }
        counts[id] = number;
        number += count;
    }
    for (int i = block_sum(tiles) + thread_index(); i < a.tile_count; i += kThreads) AT(a.tiles, i).count = 0;
    count_pairs(true);
}
KERNEL_END
