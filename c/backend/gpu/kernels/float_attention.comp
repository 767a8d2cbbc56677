// Attention in float32, for any width: a warp for each query. The warp splits into teams of threads, which
// take the keys in turn, and a thread has eight neighbouring columns at a time. Scores are scaled for exp2.
#include "backend/gpu/kernels/attention_results.h"

KERNEL_BEGIN(float_attention, Attention)
CONSTANT(0, int, kCols);      // at most
CONSTANT(1, bool, kIsPlain);  // keys and values are F16 and just that wide, with no window and no selection

CONST int kThreads = 128, kQueries = 4;
CONST int kTeamThreads = kCols / 8 < kWarpSize ? kCols / 8 : kWarpSize, kTeams = kWarpSize / kTeamThreads;
CONST int kEights = kCols / 8 / kTeamThreads;   // of a thread
CONST int kBatch = kIsPlain ? 8 / kEights : 1;  // of a team's keys that are in flight
LAUNCH_BOUNDS(kThreads, 1);

int row, head;
BatchRow about;
Keys keys;
vec4 q[2 * kEights], sums[2 * kEights];
float top, total;

// Of the thread's i-th four.
DEVICE int own_col(int i) { return (i / 2 * kTeamThreads + lane_index() % kTeamThreads) * 8 + i % 2 * 4; }

DEVICE vec4 cached_four(Address cached, Format format, int cols, int i) {
    vec4 values = vec4(0.0f);
    UNROLLED (j, 4)
        if (own_col(i) + j < cols) values[j] = cached_value(cached, format, own_col(i) + j);
    return values;
}

DEVICE vec4 widened(uvec4 halves, int i) {
    const vec2 low = unpackHalf2x16(i % 2 == 0 ? halves.x : halves.z),
               high = unpackHalf2x16(i % 2 == 0 ? halves.y : halves.w);
    return vec4(low.x, low.y, high.x, high.y);
}

// Past the end it is the last key again, which is masked.
DEVICE void attend_batch(int first, int end) {
    const int own_first = first + lane_index() / kTeamThreads, cached_head = head / a.group;
    const Format format = min(own_first, end - 1) < keys.in_window ? kF32 : a.keys.format;
    Address key, value;
    uvec4 packed_keys[kBatch * kEights], packed_values[kBatch * kEights];
    UNROLLED (b, kBatch) {
        const int k = min(own_first + b * kTeams, end - 1);
        key = kIsPlain ? cached_row(a.keys, about, cached_head, k)
                       : key_row(a, about, keys, row, cached_head, k);
        value = !kIsPlain && a.values.offset_bytes == a.keys.offset_bytes
                    ? key
                    : cached_row(a.values, about, cached_head,
                                 kIsPlain ? k : selected_row(a.selection, row, keys.dropped, k));
        UNROLLED (i, kIsPlain ? kEights : 0) {
            packed_keys[b * kEights + i] = AT(Uvec4s(key), own_col(2 * i) / 8);
            packed_values[b * kEights + i] = AT(Uvec4s(value), own_col(2 * i) / 8);
        }
    }
    float scores[kBatch], higher = top;
    UNROLLED (b, kBatch) {
        float score = 0.0f;
        UNROLLED (i, 2 * kEights)
            score = add_dot(q[i],
                            kIsPlain ? widened(packed_keys[b * kEights + i / 2], i)
                                     : cached_four(key, format, a.key_cols, i),
                            score);
        score = warp_sum(score, kTeamThreads);
        scores[b] = own_first + b * kTeams < end ? score : -INFINITY;
        higher = max(higher, scores[b]);
    }
    higher = warp_max(higher, kWarpSize);
    const float keep = exp2(top - higher);
    top = higher;
    total *= keep;
    UNROLLED (i, 2 * kEights) sums[i] = sums[i] * keep;
    UNROLLED (b, kBatch) {
        const float share = exp2(scores[b] - top);
        total += share;
        UNROLLED (i, 2 * kEights)
            sums[i] = multiply_add(kIsPlain ? widened(packed_values[b * kEights + i / 2], i)
                                            : cached_four(value, format, a.value_cols, i),
                                   share, sums[i]);
    }
}

DEVICE float sum_of_teams(float value) {
    UNROLLED (step, 2)
        if (kTeamThreads << step < kWarpSize) value += exchange(value, kTeamThreads << step);
    return value;
}

DEVICE void run() {
    await_inputs();
    const int query = block_x() * kQueries + warp_index();
    if (warp_index() >= kQueries || query >= a.rows * a.heads) return;
    row = a.first_row + query / a.heads;
    head = query % a.heads;
    about = AT(a.batch, row);
    keys = keys_of(a, about, row);
    const int first = block_z() * chunk_keys(a, keys.count),
              end = min(keys.count, first + chunk_keys(a, keys.count));
    if (first >= end) return;
    UNROLLED (i, 2 * kEights) {
        q[i] = load_some(row_of(a.q, row) + head * a.key_cols, own_col(i), a.key_cols) * (a.scale * kLog2E);
        sums[i] = vec4(0.0f);
    }
    top = -INFINITY;
    total = 0.0f;
    ROLLED for (int k = first; k < end; k += kBatch * kTeams) attend_batch(k, end);

    total = sum_of_teams(total);
    Floats y = result_of(a, row, head, block_z());
    const float scale = result_scale(a, head, top, total);
    UNROLLED (i, 2 * kEights) {
        UNROLLED (j, 4) sums[i][j] = sum_of_teams(sums[i][j]);
        if (lane_index() < kTeamThreads) store_some(y, own_col(i), a.value_cols, sums[i] * scale);
    }
    if (lane_index() == 0) store_softmax(a, y, top, total);
}
KERNEL_END
