// The operands of device/op.h and device/batch.h as kernels get them: with the device's addresses, and in 32
// bits where those are enough.
#ifndef SPILLWAY_KERNELS_OPERANDS_H
#define SPILLWAY_KERNELS_OPERANDS_H

#include "backend/gpu/kernels/language.h"

NAMESPACE_BEGIN

// An offset of 64 bits must be unsigned, or glslang makes invalid code of it.
SHARED_FUNCTION uint64_t wide_product(int a, int b) { return uint64_t(uint(a)) * uint(b); }

struct GpuTensor {
    Floats data;
    int rows, cols, stride;
};

SHARED_FUNCTION Floats row_of(GpuTensor t, int row) { return t.data + wide_product(row, t.stride); }

struct BatchRow {  // what kernels know of a row of the batch, and of its span
    Longs pages;
    Address fixed_block;
    int first_row, rows, position, committed;
    Flag speculative;
    int token;
    int output_row;  // of output i, in row i
};

POINTER(BatchRows, BatchRow, 8);

SHARED_FUNCTION int position_of(BatchRow about, int row) { return about.position + row - about.first_row; }

struct GpuCache {
    int64_t offset_bytes;
    Format format;
    int width, row_bytes;
    int ratio_bits, page_row_bits;  // their logarithms
};

SHARED_FUNCTION Address cached_row(GpuCache cache, BatchRow about, int head, int row) {
    const int page = row >> cache.page_row_bits, within = row + ((head - page) << cache.page_row_bits);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): GLSL keeps an address as a number
    return Address(uint64_t(AT(about.pages, page) + cache.offset_bytes + within * cache.row_bytes));
}

struct GpuRecent {
    GpuTensor x;
    int64_t ring_offset_bytes;
    int ring_rows;
};

SHARED_FUNCTION Floats ring_row(GpuRecent recent, BatchRow about, int position) {
    return Floats(about.fixed_block + uint64_t(recent.ring_offset_bytes)) +
           uint(position) % uint(recent.ring_rows) * uint(recent.x.cols);
}

SHARED_FUNCTION Floats recent_row(GpuRecent recent, BatchRow about, int position) {
    if (position < about.position) return ring_row(recent, about, position);
    return row_of(recent.x, about.first_row + position - about.position);
}

struct GpuRotation {
    Floats frequencies;
    int pairs, head_cols, first_col;
    Flag interleaved;
};

struct GpuSelection {
    Ints rows;
    int top_k, pool, least_tail;
};

SHARED_FUNCTION int whole_pools(GpuSelection selection, int visible) {
    return visible > selection.least_tail ? int(uint(visible - selection.least_tail) / uint(selection.pool))
                                          : 0;
}

SHARED_FUNCTION int dropped_rows(GpuSelection selection, int visible) {
    const int pools = IS_SET(selection.rows) ? whole_pools(selection, visible) : 0;
    return pools > selection.top_k ? (pools - selection.top_k) * selection.pool : 0;
}

SHARED_FUNCTION int selected_row(GpuSelection selection, int batch_row, int dropped, int i) {
    if (dropped == 0 || i >= selection.top_k * selection.pool) return i + dropped;
    const uint entry = uint(i) / uint(selection.pool);
    const int pool = AT_OR(Ints, selection.rows, wide_product(batch_row, selection.top_k) + entry, 0);
    return i + (pool - int(entry)) * selection.pool;
}

struct WeightShape {
    Format format;
    int cols, row_bytes, scale_row_bytes;
    int scale_row_bits;  // the logarithm of how many rows share their scales
};

struct WeightRow {
    Address codes, scales;
};

SHARED_FUNCTION WeightRow weight_row(WeightShape shape, WeightRow first, int phase, int row) {
    WeightRow found = {
        first.codes + wide_product(row, shape.row_bytes),
        first.scales + wide_product((phase + row) >> shape.scale_row_bits, shape.scale_row_bytes)};
    return found;
}

struct GpuWeight {
    WeightRow first;
    WeightShape shape;
    int phase;
};

NAMESPACE_END
#endif
