// What the two attention kernels on tensor cores share. A warp scores 16 queries against 32 keys at a time,
// and sums a slice of their values.
#pragma once

#include "backend/gpu/kernels/attention_results.h"
#include "backend/gpu/kernels/stage.h"
#include "backend/gpu/launch/launches.h"

namespace spillway {

constexpr int kWarpKeys = 32;

struct AttentionBlock {
    int first_query, last_row;
    Keys keys;       // of that row
    int first, end;  // of those, the block's own
};

// Late rows see the most, so their blocks start first.
DEVICE AttentionBlock find_block(const Attention& a, int queries) {
    const int first_query = (grid_x() - 1 - block_x()) * queries;
    const int last_row = a.first_row + min((first_query + queries - 1) / a.row_queries, a.rows - 1);
    const Keys keys = keys_of(a, a.batch[last_row], last_row);
    const int first = block_z() * chunk_keys(a, keys.count);
    return {first_query, last_row, keys, first, min(keys.count, first + chunk_keys(a, keys.count))};
}

// Where key i lies. Past the end it is the last key again, which is masked.
DEVICE const uint8_t* find_key(const Attention& a, const AttentionBlock& block, int i) {
    const int row = block.last_row;
    i = min(i, block.end - 1);
    if (i >= block.keys.in_window) return key_row(a, a.batch[row], block.keys, row, blockIdx.y, i);
    return a.narrow_window +
           int64_t((row - a.first_row) * a.window_step + a.window_rows - 1 - i) * a.key_cols * 2;
}

template <class T>
DEVICE T* address_of_lane(T* own, int lane) {
    return reinterpret_cast<T*>(__shfl_sync(0xffffffff, reinterpret_cast<uintptr_t>(own), lane));
}

struct Query {  // a lane has two: rows g and g + 8 of its warp's fragments
    int row, head;
    bool is_real;
    int end;  // of the keys that it sees
    float top, total;
};

DEVICE Query find_query(const Attention& a, const AttentionBlock& block, int index) {
    const int number = block.first_query + index;
    const int row = a.first_row + number / a.row_queries, head = number % a.row_queries;
    return {min(row, block.last_row),
            block_y() * a.group + min(head, a.group - 1),
            row <= block.last_row && head < a.group,
            block.end - max(block.last_row - row, 0),
            -INFINITY,
            0};
}

DEVICE const float* values_of(const Attention& a, const Query& query) {
    return row_of(a.q, query.row) + query.head * a.key_cols;
}

// ---- Rope. A block that applies it has a single row.

// The cosine and sine for each pair of a head. A pair that is not rotated has the angle 0.
DEVICE float2* shared_turns() { return shared_array<float2, kFusedKeyCols / 2, 0>(); }

// They can be used after the next barrier.
DEVICE void find_turns(const Attention& a, int row) {
    ROLLED for (int i = thread_index(); i < kFusedKeyCols / 2; i += thread_count()) {
        const uint pair = uint(i - a.rotation.first_col / 2);
        const vec2 turn = pair < uint(a.rotation.pairs)
                              ? cosine_and_sine(position_of(a.batch[row], row), a.rotation.frequencies[pair])
                              : vec2(1, 0);
        shared_turns()[i] = {turn.x, turn.y};
    }
}

// Whether any column before this one may be rotated.
DEVICE bool turns_before(const Attention& a, int col) {
    return a.rotation.pairs > 0 && a.rotation.first_col < col;
}

// Rotates the pair at this column of a head: forwards, or with a `direction` of -1 backwards.
DEVICE void turn_pair(int col, float direction, float& first, float& second) {
    const float2 turn = shared_turns()[uint(col) / 2];
    const float sine = direction * turn.y, turned = first * turn.x - second * sine;
    second = second * turn.x + first * sine;
    first = turned;
}

// ---- The softmax

// Scales and masks the scores of the keys from `first` on, and returns the highest so far.
DEVICE float mask_scores(float (&scores)[4][4], const Query& query, int half, int first, float scale) {
    float top = query.top;
    UNROLLED (i, 8) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = first + i / 2 * 8 + thread_index() % 4 * 2 + i % 2 < query.end ? score * scale : -INFINITY;
        top = fmaxf(top, score);
    }
    return warp_max(top, 4);
}

// Turns scores into shares, and scales the sums so far to match.
template <int N>
DEVICE void soften(float (&scores)[4][4], float (&sums)[N][4], Query& query, int half, float top) {
    if (top != query.top) {
        const float keep = exp2f(query.top - top);
        query.top = top;
        query.total *= keep;
        UNROLLED (i, 2 * N) sums[i / 2][2 * half + i % 2] *= keep;
    }
    UNROLLED (i, 8) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = exp2f(score - top);
        query.total += score;
    }
}

// ---- Results

// In the tiled order of staging.h, where a lane of the weights has the columns of so many fragments.
template <int kLaneFragments, int N>
DEVICE void stage_sums(uint16_t* to, const float (&sums)[N][4], int half) {
    UNROLLED (i, N / 4) {
        const int first = i / kLaneFragments * 4 * kLaneFragments + i % kLaneFragments;
        const auto pair = [&](int lane) {
            const float* const two = sums[first + lane * kLaneFragments] + 2 * half;
            return bf16_pair(two[0], two[1]);
        };
        reinterpret_cast<uint4*>(to)[4 * i + threadIdx.x % 4] = {pair(0), pair(1), pair(2), pair(3)};
    }
}

// The warp's slice of a query's results, from `first_col` on. `total` is the softmax's.
template <bool kMayTurn, int N>
DEVICE void store_sums(const Attention& a, const Query& query, float (&sums)[N][4], int half, int first_col,
                       float total) {
    if (!query.is_real) return;
    const int col = first_col + threadIdx.x % 4 * 2;
    const float scale = result_scale(a, query.head, query.top, total);
    UNROLLED (i, 2 * N) sums[i / 2][2 * half + i % 2] *= scale;
    UNROLLED (eight, kMayTurn ? N / 8 : 0) {
        if (a.partials || !turns_before(a, first_col + 64 * eight + 64)) continue;
        UNROLLED (i, 8) {
            float* const pair = sums[8 * eight + i] + 2 * half;
            turn_pair(col + 64 * eight + 8 * i, -1, pair[0], pair[1]);
        }
    }
    if (a.partials || a.y.data) {
        float* const y = result_of(a, query.row, query.head, block_z());
        UNROLLED (n, N)
            *reinterpret_cast<float2*>(y + col + 8 * n) = {sums[n][2 * half], sums[n][2 * half + 1]};
        if (col == 0) store_softmax(a, y, query.top, total);
    }
    if constexpr (N % 8 == 0) {
        if (a.partials || !a.staged.rows.data) return;
        uint16_t* const to = Halves(row_of(a.staged.rows, query.row)) + query.head * a.value_cols + first_col;
        a.staged.staging.lane_cols == 8 ? stage_sums<1>(to, sums, half) : stage_sums<2>(to, sums, half);
    }
}

}  // namespace spillway
