// The rows that a row program works on, four values at a time. An op loads a batch of vectors before it
// stores any, so that their loads are in flight together.

CONST int kBatch = 4;

struct Row {
    Floats data;
    int count;
};

DEVICE Row row_at(Floats data, int count) {
    is_global(Address(data));
    Row row = {data, count};
    return row;
}

// Past the end, values read as zero, and are not written.
DEVICE vec4 load(Row row, int at) {
    if (!kAligned) return load_some(row.data, at, row.count);
    return at < row.count ? AT(Vec4s(row.data + at), 0) : vec4(0.0f);
}

DEVICE void store(Row row, int at, vec4 values) {
    if (!kAligned) store_some(row.data, at, row.count, values);
    if (kAligned && at < row.count) AT(Vec4s(row.data + at), 0) = values;
}

// The block's row of a tensor, or its part of that.
DEVICE int first_col() { return max(part_col, 0); }
DEVICE Row part_of(Floats data, int count) {
    return row_at(data + first_col(), part_col < 0 ? count : kPartCols);
}
DEVICE Row here(GpuTensor t) { return part_of(row_of(t, block_x()), t.cols); }
DEVICE int position() { return position_of(about[0], block_x()); }

// A thread's first column, and the step to its next.
DEVICE int own_col() { return 4 * thread_index(); }
DEVICE int col_step() { return 4 * thread_count(); }

// y = scale * x, added to y if `add`.
DEVICE void scale_row(Row y, Row x, float scale, bool add) {
    ROLLED for (int at = own_col(); at < y.count; at += kBatch * col_step()) {
        vec4 values[kBatch];
        UNROLLED (b, kBatch) {
            values[b] = load(x, at + b * col_step()) * scale;
            if (add) values[b] = load(y, at + b * col_step()) + values[b];
        }
        UNROLLED (b, kBatch) store(y, at + b * col_step(), values[b]);
    }
}

// Of the vectors at `first`, and at each `step` from there.
DEVICE float own_squares(Row x, int first, int step) {
    float sum = 0.0f;
    ROLLED for (int at = first; at < x.count; at += 2 * kBatch * step) {
        vec4 values[2 * kBatch];
        UNROLLED (b, 2 * kBatch) values[b] = load(x, at + b * step);
        UNROLLED (b, 2 * kBatch) sum = add_dot(values[b], values[b], sum);
    }
    return sum;
}

DEVICE vec4 sigmoids(vec4 x) { return vec4(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)); }
