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
};

SHARED_FUNCTION int visible_keys(IN(Indexing) a, int row) {
    return (position_of(AT(a.batch, row), row) + 1) >> a.keys.ratio_bits;
}

SHARED_FUNCTION Floats scores_of(IN(Indexing) a, int row) {
    return a.scores + uint64_t((row - a.first_row) * AT(a.row_stride, 0));
}

NAMESPACE_END
#endif
