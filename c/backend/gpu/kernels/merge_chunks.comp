// A thread for each column of a query. Of every 32 neighbours, the c-th weighs chunk c.
#include "backend/gpu/kernels/attention_results.h"
#include "backend/gpu/kernels/stage.h"
#include "backend/gpu/kernels/wide_exchange.h"

KERNEL_BEGIN(merge_chunks, Attention)
CONST int kThreads = 128;
LAUNCH_BOUNDS(kThreads, 1);
BLOCK_SHARED(float, shares, kMaxChunks);

DEVICE void run() {
    const int row = a.first_row + block_z(), head = block_y(), chunk = thread_index() % kMaxChunks;
    BatchRow about = AT(a.batch, row);
    const int count = keys_of(a, about, row).count,
              chunks = (count + chunk_keys(a, count) - 1) / chunk_keys(a, count);
    const int col = block_x() * kThreads + thread_index(), stride = partial_floats(a.value_cols);
    Floats partials = partial_of(a, row, head, 0);
    const float sink = sink_of(a, head);
    const int position = position_of(about, row);
    const uint pair = uint(col - a.rotation.first_col) / 2u;
    const bool turns = pair < uint(a.rotation.pairs);
    const vec2 turned =
        cosine_and_sine(a.backwards ? -position : position, turns ? AT(a.rotation.frequencies, pair) : 0.0f);
    await_inputs();
    float values[kMaxChunks];
    UNROLLED (c, kMaxChunks)
        values[c] = c < chunks && col < a.value_cols ? AT(partials, c * stride + col) : 0.0f;
    Floats tail = partials + (min(chunk, chunks - 1) * stride + a.value_cols);
    const float own_top = AT(tail, 0), own_total = AT(tail, 1);
    float top = own_top;
    UNROLLED (step, 5) top = max(top, exchange_in_block(top, 16 >> step));
    const float share = chunk < chunks ? exp2(own_top - top) : 0.0f;
    float total = share * own_total;
    UNROLLED (step, 5) total += exchange_in_block(total, 16 >> step);
    if (thread_index() < kMaxChunks) shares[chunk] = share / (total + exp2(sink - top));
    barrier();
    float sum = 0.0f;
    UNROLLED (c, kMaxChunks) sum = fma(values[c], shares[c], sum);
    const float partner = exchange(sum, 1);
    if (turns) sum = sum * turned.x + (col % 2 != 0 ? partner : -partner) * turned.y;
    if (col >= a.value_cols) return;
    AT(row_of(a.y, row), head * a.value_cols + col) = sum;
    store_staged(a.staged, row, head * a.value_cols + col, sum);
}
KERNEL_END
