// Both attention ops, as an online softmax. A row's keys are numbered: its window, newest first, and then
// its cached rows. The rows of short spans would leave the device idle, so their keys are split into chunks
// whose results a second kernel merges. How a row is split depends on that row alone.
#ifndef SPILLWAY_KERNELS_ATTENTION_H
#define SPILLWAY_KERNELS_ATTENTION_H

#include "backend/gpu/kernels/operands.h"
#include "backend/gpu/kernels/staging.h"

NAMESPACE_BEGIN

CONST int kMaxChunks = 32;

ARGUMENTS(Attention) {
    LaunchOrder order;
    BatchRows batch;
    GpuTensor y, q;
    int heads, group;  // `group` heads share a cached one
    int key_cols, value_cols;
    GpuCache keys, values;  // of width 0 if there is only a window
    GpuSelection selection;
    GpuRecent window;
    int window_rows;
    Flag sees_span;
    Floats sinks;  // may be null
    float scale;

    int first_row, rows;  // of this launch; unless they are split, they belong to one span
    // If not null: [rows, heads, kMaxChunks] of value_cols sums, their softmax's top, and its total.
    Floats partials;
    // nvidia/ reads the window from a copy in 16 bits, where each row's starts this many rows after the
    // last's.
    Address narrow_window;
    int window_step;
    int row_queries;  // a launch's queries are numbered row by row, with this many for each
    Flag spans_rows;  // a block may have several

    // Work that some kernels fuse in. merge_chunks rotates y back and stages it; launches.h says what the
    // kernels of nvidia/ do. If y is only staged, its data is null.
    Flag norms_queries;
    float query_eps;
    GpuRotation rotation;  // of neighbouring pairs
    StagedResults staged;
};

SHARED_CONSTEXPR int partial_floats(int value_cols) { return (value_cols + 2 + 3) / 4 * 4; }

struct Keys {  // of one row
    int last;  // position of the window
    int in_window, count;
    int dropped;  // of the cached rows that it sees
};

SHARED_FUNCTION Keys keys_of(IN(Attention) a, BatchRow about, int row) {
    const int position = position_of(about, row);
    const int last = a.sees_span ? about.position + about.rows - 1 : position;
    const int in_window = a.window_rows < last + 1 ? a.window_rows : last + 1;
    const int visible = a.keys.width == 0 ? 0 : (position + 1) >> a.keys.ratio_bits;
    const int dropped = dropped_rows(a.selection, visible);
    const Keys keys = {last, in_window, in_window + visible - dropped, dropped};
    return keys;
}

SHARED_FUNCTION int chunk_keys(IN(Attention) a, int count) {
    const int kTile = 32;
    return IS_SET(a.partials) ? ((count + kMaxChunks - 1) / kMaxChunks + kTile - 1) / kTile * kTile : count;
}

// Key i, which is float32 if it lies in the window.
SHARED_FUNCTION Address key_row(IN(Attention) a, BatchRow about, Keys keys, int row, int head, int i) {
    if (i < keys.in_window) return Address(recent_row(a.window, about, keys.last - i));
    return cached_row(a.keys, about, head, selected_row(a.selection, row, keys.dropped, i - keys.in_window));
}

SHARED_FUNCTION Floats partial_of(IN(Attention) a, int row, int head, int chunk) {
    return a.partials +
           (((row - a.first_row) * a.heads + head) * kMaxChunks + chunk) * partial_floats(a.value_cols);
}

NAMESPACE_END
#endif
