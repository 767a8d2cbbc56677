// Both attention ops, as an online softmax. A row's keys are numbered: its window, newest first, and then
// its cached rows. The rows of short spans would leave the device idle, so their keys are split into chunks
// whose results a second kernel merges. How a row is split depends on that row alone.
#pragma once

#include "backend/gpu/kernels/gemm.h"

namespace spillway {

constexpr int kMaxChunks = 32;

struct Attention {
    LaunchOrder order;
    const BatchRow* batch;
    Tensor y, q;
    int heads, group;  // `group` heads share a cached one
    int key_cols, value_cols;
    Paged keys, values;  // of width 0 if there is only a window
    Selection selection;
    Recent window;
    int window_rows;
    bool sees_span;
    const float* sinks;  // may be null
    float scale;

    int first_row, rows;  // of this launch; unless they are split, they belong to one span
    // If not null: [rows, heads, kMaxChunks] of value_cols sums, their softmax's top, and its total.
    float* partials;
    // Tensor cores read the window from a copy in 16 bits, where each row's starts this many rows after the
    // last's.
    uint8_t* narrow_window;
    int window_step;
    int row_queries;  // a launch's queries are numbered row by row, with this many for each

    // What follows the merging of chunks at no cost: turning y's neighbouring pairs, and staging it.
    Rotation rotation;
    bool backwards;
    StagedResults staged;
};

SHARED_CONSTEXPR int partial_floats(int value_cols) { return (value_cols + 2 + 3) / 4 * 4; }

struct Keys {  // of one row
    int last;  // position of the window
    int in_window, count;
};

SHARED_FUNCTION Keys keys_of(const Attention& a, const BatchRow& batch_row, int row) {
    const int position = position_of(batch_row, row);
    const int last = a.sees_span ? int(batch_row.span.position + batch_row.span.rows) - 1 : position;
    const int in_window = a.window_rows < last + 1 ? a.window_rows : last + 1;
    const int visible = a.keys.width == 0 ? 0 : (position + 1) / int(a.keys.ratio);
    return {last, in_window,
            in_window + (a.selection.rows && a.selection.top_k < visible ? int(a.selection.top_k) : visible)};
}

SHARED_FUNCTION int chunk_keys(const Attention& a, int count) {
    constexpr int kTile = 32;
    return a.partials ? ((count + kMaxChunks - 1) / kMaxChunks + kTile - 1) / kTile * kTile : count;
}

// Key or value i, which is float32 if it lies in the window.
SHARED_FUNCTION const uint8_t* key_row(const Attention& a, const Paged& cache, const Span& span,
                                       const Keys& keys, int row, int head, int i) {
    if (i < keys.in_window)
        return reinterpret_cast<const uint8_t*>(recent_row(a.window, span, keys.last - i));
    i -= keys.in_window;
    return cached_row(cache, span, head,
                      a.selection.rows ? a.selection.rows[row * a.selection.top_k + i] : i);
}

SHARED_FUNCTION float* partial_of(const Attention& a, int row, int head, int chunk) {
    return a.partials + ((int64_t(row - a.first_row) * a.heads + head) * kMaxChunks + chunk) *
                            partial_floats(a.value_cols);
}

SHARED_CONSTEXPR int64_t narrow_window_rows(int64_t rows, int64_t window_rows, int64_t step) {
    return (rows - 1) * step + window_rows;
}

Launch float_attention(const Attention& a);
Launch merge_chunks(const Attention& a);
// For caches of 16 bits, and the widths of the published models.
bool tensor_cores_can_attend(const Attention& a);
Launch tensor_attention(Attention a);
Launch copy_window(const Attention& a);

}  // namespace spillway
