// The indexer's scores in float32: a thread for each key.
#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/indexer.h"

KERNEL_BEGIN(float_scores, Indexing)
CONST int kThreads = 128, kHeads = 8;  // that share a load of the key
LAUNCH_BOUNDS(kThreads, 1);

DEVICE void run() {
    await_inputs();
    const int row = a.first_row + block_x(), heads = a.weights.cols, width = a.keys.width;
    const ScoredKeys keys = scored_keys(a, row);
    const int count = keys.count;
    if (count <= a.selection.top_k) return;
    for (int k = block_y() * kThreads + thread_index(); k < count; k += grid_y() * kThreads) {
        Address key = scored_key(a, AT(a.batch, row), keys, row, k);
        float sum = 0.0f;
        for (int first = 0; first < heads; first += kHeads) {
            float dots[kHeads];
            UNROLLED (h, kHeads) dots[h] = 0.0f;
            for (int col = 0; col < width; col++) {
                const float value = cached_value(key, a.keys.format, col);
                UNROLLED (h, kHeads)
                    dots[h] =
                        fma(AT(row_of(a.q, row), min(first + h, heads - 1) * width + col), value, dots[h]);
            }
            UNROLLED (h, kHeads)
                if (first + h < heads)
                    sum = fma(head_weight(a, row, first + h), dots[h] < 0.0f ? 0.0f : dots[h], sum);
        }
        AT(scores_of(a, row), k) = sum;
    }
}
KERNEL_END
