// Attention in float32, for any width: a warp for each query. Scores are in units of log 2.
#include "backend/gpu/kernels/attention_results.h"

KERNEL_BEGIN(float_attention, Attention)
CONSTANT(0, int, kCols);  // at most
CONST int kThreads = 128, kQueries = 4, kLaneCols = kCols / kWarpSize;
LAUNCH_BOUNDS(kThreads, 1);

DEVICE void run() {
    await_inputs();
    const int lane = lane_index(), query = block_x() * kQueries + warp_index();
    if (warp_index() >= kQueries || query >= a.rows * a.heads) return;
    const int row = a.first_row + query / a.heads, head = query % a.heads;
    BatchRow about = AT(a.batch, row);
    const Keys keys = keys_of(a, about, row);
    const int first = block_z() * chunk_keys(a, keys.count),
              end = min(keys.count, first + chunk_keys(a, keys.count));
    if (first >= end) return;
    float q[kLaneCols], sums[kLaneCols], top = -INFINITY, total = 0.0f;
    UNROLLED (i, kLaneCols) {
        const int col = lane + i * kWarpSize;
        q[i] = col < a.key_cols ? AT(row_of(a.q, row), head * a.key_cols + col) * (a.scale * kLog2E) : 0.0f;
        sums[i] = 0.0f;
    }
    for (int k = first; k < end; k++) {
        const Format format = k < keys.in_window ? kF32 : a.keys.format;
        Address key = key_row(a, about, keys, row, head / a.group, k);
        Address value = k < keys.in_window || IS_SET(a.selection.rows)
                            ? key
                            : cached_row(a.values, about, head / a.group, k - keys.in_window);
        float score = 0.0f;
        UNROLLED (i, kLaneCols) {
            const int col = lane + i * kWarpSize;
            if (col < a.key_cols) score = fma(q[i], cached_value(key, format, col), score);
        }
        score = warp_sum(score, kWarpSize);
        const float higher = max(top, score), keep = exp2(top - higher), share = exp2(score - higher);
        total = fma(total, keep, share);
        top = higher;
        UNROLLED (i, kLaneCols) {
            const int col = lane + i * kWarpSize;
            if (col < a.value_cols) sums[i] = fma(share, cached_value(value, format, col), sums[i] * keep);
        }
    }
    Floats y = result_of(a, row, head, block_z());
    const float scale = result_scale(a, head, top, total);
    UNROLLED (i, kLaneCols) {
        const int col = lane + i * kWarpSize;
        if (col < a.value_cols) AT(y, col) = sums[i] * scale;
    }
    if (lane == 0) store_softmax(a, y, top, total);
}
KERNEL_END
