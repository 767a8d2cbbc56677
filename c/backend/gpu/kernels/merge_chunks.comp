// A thread for each four columns of a query. Of every 32 neighbours, the c-th weighs chunk c.
#include "backend/gpu/kernels/attention_results.h"
#include "backend/gpu/kernels/stage.h"
#include "backend/gpu/kernels/wide_exchange.h"

KERNEL_BEGIN(merge_chunks, Attention)
CONST int kThreads = 128, kBatch = 16;  // of chunks that are in flight
LAUNCH_BOUNDS(kThreads, 1);
BLOCK_SHARED(float, shares, kMaxChunks);

vec4 values[kBatch];

// Past the last chunk they are zeros.
DEVICE void load_batch(Floats columns, int first, int chunks) {
    UNROLLED (c, kBatch)
        values[c] = first + c < chunks ? AT(Vec4s(columns + (first + c) * partial_floats(a.value_cols)), 0)
                                       : vec4(0.0f);
}

// Of the pair from this column on.
DEVICE vec2 turn_back(int col, int position) {
    const uint pair = uint(col - a.rotation.first_col) / 2u;
    if (pair >= uint(a.rotation.pairs)) return vec2(1.0f, 0.0f);
    return cosine_and_sine(-position, AT(a.rotation.frequencies, pair));
}

DEVICE void run() {
    const int row = a.first_row + block_z(), head = block_y(), chunk = thread_index() % kMaxChunks;
    BatchRow about = AT(a.batch, row);
    const int count = keys_of(a, about, row).count,
              chunks = (count + chunk_keys(a, count) - 1) / chunk_keys(a, count);
    const int col = 4 * (block_x() * kThreads + thread_index()), stride = partial_floats(a.value_cols);
    Floats partials = partial_of(a, row, head, 0);
    const float sink = sink_of(a, head);
    const vec2 low = turn_back(col, position_of(about, row)),
               high = turn_back(col + 2, position_of(about, row));
    Floats columns = partials + (col < a.value_cols ? col : 0);
    await_inputs();
    load_batch(columns, 0, chunks);
    Floats tail = partials + (min(chunk, chunks - 1) * stride + a.value_cols);
    const float own_top = AT(tail, 0), own_total = AT(tail, 1);
    float top = own_top;
    UNROLLED (step, 5) top = max(top, exchange_in_block(top, 16 >> step));
    const float share = chunk < chunks ? exp2(own_top - top) : 0.0f;
    float total = share * own_total;
    UNROLLED (step, 5) total += exchange_in_block(total, 16 >> step);
    if (thread_index() < kMaxChunks) shares[chunk] = share / (total + exp2(sink - top));
    barrier();
    if (col >= a.value_cols) return;
    vec4 sum = vec4(0.0f);
    ROLLED for (int first = 0; first < chunks; first += kBatch) {
        if (first > 0) load_batch(columns, first, chunks);
        UNROLLED (c, kBatch) sum = multiply_add(values[c], shares[first + c], sum);
    }
    sum = vec4(sum.x * low.x - sum.y * low.y, sum.y * low.x + sum.x * low.y, sum.z * high.x - sum.w * high.y,
               sum.w * high.x + sum.z * high.y);
    if (IS_SET(a.y.data)) store_some(row_of(a.y, row) + head * a.value_cols, col, a.value_cols, sum);
    store_staged(a.staged, row, head * a.value_cols + col, sum);
}
KERNEL_END
