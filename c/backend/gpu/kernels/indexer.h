// The indexer, a slice of rows at a time: one kernel scores their keys, and another keeps the best. Keys are
// read from their pages, and a score is computed in one way whatever the slice or the grid.
#ifndef SPILLWAY_KERNELS_INDEXER_H
#define SPILLWAY_KERNELS_INDEXER_H

#include "backend/gpu/kernels/operands.h"

NAMESPACE_BEGIN

ARGUMENTS(Indexing) {
    LaunchOrder order;
    BatchRows batch;
    GpuSelection selection;
    GpuTensor q, weights;
    GpuCache keys;
    int first_row, rows;
    Floats scores;     // [rows, *row_stride]
    Longs row_stride;  // it grows with the context, which a replayed launch cannot
    GpuSelection among;
    int span_row, span_rows;  // for a kernel that takes the slice's spans one by one
};

struct ScoredKeys {  // of one row: all that it sees, but those dropped from its candidates
    int count, dropped;
};

SHARED_FUNCTION ScoredKeys scored_keys(IN(Indexing) a, int row) {
    const int visible = (position_of(AT(a.batch, row), row) + 1) >> a.keys.ratio_bits;
    const int dropped = dropped_rows(a.among, visible);
    const ScoredKeys keys = {visible - dropped, dropped};
    return keys;
}

// Past the end it is the last key again.
SHARED_FUNCTION Address scored_key(IN(Indexing) a, BatchRow about, ScoredKeys keys, int row, int i) {
    return cached_row(a.keys, about, 0,
                      selected_row(a.among, row, keys.dropped, i < keys.count ? i : keys.count - 1));
}

// 0 for a head that only pads.
SHARED_FUNCTION float head_weight(IN(Indexing) a, int row, int head) {
    const int last = a.weights.cols - 1;
    const float weight = AT_OR(Floats, a.weights.data,
                               wide_product(row, a.weights.stride) + uint(head < last ? head : last), 1.0f);
    return head <= last ? weight : 0.0f;
}

SHARED_FUNCTION Floats scores_of(IN(Indexing) a, int row) {
    return a.scores + uint64_t((row - a.first_row) * AT(a.row_stride, 0));
}

NAMESPACE_END
#endif
