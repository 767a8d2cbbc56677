// The indexer, a slice of rows at a time: one kernel scores their keys, and another keeps the best. Keys are
// read from their pages, and a score is computed in one way whatever the slice or the grid.
#pragma once

#include "backend/gpu/kernels/launch.h"

namespace spillway {

struct Indexing {
    LaunchOrder order;
    const BatchRow* batch;
    IndexerOp op;
    int first_row, rows;
    float* scores;              // [rows, *row_stride]
    const int64_t* row_stride;  // it grows with the context, which a replayed launch cannot
};

SHARED_FUNCTION int visible_keys(const Indexing& a, int row) {
    return (position_of(a.batch[row], row) + 1) / int(a.op.keys.ratio);
}

SHARED_FUNCTION float* scores_of(const Indexing& a, int row) {
    return a.scores + (row - a.first_row) * *a.row_stride;
}

// How many blocks or warps to give each row, so that there are `wanted` in all.
inline int64_t parts_of_row(const Indexing& a, int64_t wanted) { return ceil_div(wanted, a.rows); }

Launch float_scores(const Indexing& a);
bool tensor_cores_can_score(const IndexerOp& op);
Launch tensor_scores(const Indexing& a);
Launch select_best(const Indexing& a);

}  // namespace spillway
