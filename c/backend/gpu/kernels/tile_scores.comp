// The indexer's scores on fragments, for keys of 128 columns. A block has one row. Each wave keeps 16 of its
// heads in registers, and multiplies them with 16 of the keys that pass through shared memory.
#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/indexer.h"

KERNEL_BEGIN(tile_scores, Indexing)
CONSTANT(0, int, kHeads);  // 32 or 64, at most

CONST int kRowVectors = 16, kSteps = 8, kStride = kRowVectors + 1;
CONST int kTileKeys = 8 * 16 * 16 / kHeads, kDotStride = kHeads / 4 + 1, kDotsAt = 64 * kStride;
BLOCK_SHARED(uvec4, tile, kDotsAt + kTileKeys * kDotStride);
#include "backend/gpu/kernels/fragments.h"
LAUNCH_BOUNDS(kThreads, kLeastBlocks);

CONST int kLoads = kTileKeys * kRowVectors / kThreads;
CONST int kKeyThreads = kHeads / 8;  // each adds up eight heads

uvec4 fetched[kLoads];

DEVICE void fetch(BatchRow about, ScoredKeys keys, int row, int first) {
    UNROLLED (i, kLoads) {
        const int key = first + (i * kThreads + thread_index()) / kRowVectors;
        fetched[i] = AT(Uvec4s(scored_key(a, about, keys, row, key)), thread_index() % kRowVectors);
    }
}

DEVICE vec4 positive(vec4 v) { return vec4(max(v.x, 0.0f), max(v.y, 0.0f), max(v.z, 0.0f), max(v.w, 0.0f)); }

DEVICE void run() {
    const int row = a.first_row + block_x(), heads = a.weights.cols;
    const ScoredKeys keys = scored_keys(a, row);
    const int count = keys.count;
    if (count <= a.selection.top_k || block_y() * kTileKeys >= count) return;
    BatchRow about = AT(a.batch, row);
    Floats scores = scores_of(a, row);
    await_inputs();
    fetch(about, keys, row, block_y() * kTileKeys);
    const int four = thread_index() % kKeyThreads * 2;
    vec4 low_weights, high_weights;
    UNROLLED (i, 4) {
        low_weights[i] = head_weight(a, row, 4 * four + i);
        high_weights[i] = head_weight(a, row, 4 * four + 4 + i);
    }
    UNROLLED (j, kHeads * kRowVectors / kThreads) {
        const int head = (j * kThreads + thread_index()) / kRowVectors, vector = thread_index() % kRowVectors;
        Vec4s from = Vec4s(row_of(a.q, row)) + 2 * (min(head, heads - 1) * kRowVectors + vector);
        tile[head * kStride + vector] = narrow_eight(AT(from, 0), AT(from, 1));
    }
    barrier();
    const int first_head = wave_index() % (kHeads / 16) * 16, first_key = wave_index() / (kHeads / 16) * 16;
    Right q[kSteps];
    UNROLLED (k, kSteps) q[k] = load_right(first_head * kStride + 2 * k, kStride);
    barrier();

    ROLLED for (int first = block_y() * kTileKeys; first < count; first += grid_y() * kTileKeys) {
        UNROLLED (i, kLoads)
            tile[(i * kThreads + thread_index()) / kRowVectors * kStride + thread_index() % kRowVectors] =
                fetched[i];
        barrier();
        if (first + grid_y() * kTileKeys < count) fetch(about, keys, row, first + grid_y() * kTileKeys);
        Sums dots = zero_sums();
        UNROLLED (k, kSteps) dots = multiply_add(load_left(first_key * kStride + 2 * k, kStride), q[k], dots);
        store_sums(dots, kDotsAt + first_key * kDotStride + first_head / 4, kDotStride);
        barrier();
        for (int key = thread_index() / kKeyThreads; key < kTileKeys; key += kThreads / kKeyThreads) {
            const int at = kDotsAt + key * kDotStride + four;
            const float own = add_dot(high_weights, positive(as_floats(tile[at + 1])),
                                      add_dot(low_weights, positive(as_floats(tile[at])), 0.0f));
            const float score = warp_sum(own, kKeyThreads);
            if (four == 0 && first + key < count) AT(scores, first + key) = score;
        }
    }
}
KERNEL_END
