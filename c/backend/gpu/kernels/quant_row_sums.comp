// Weighted sums of a quant's rows, in float32. A thread has a group of one head's columns for one token.
#include "backend/gpu/kernels/quants.h"
#include "backend/gpu/kernels/wide_exchange.h"

KERNEL_BEGIN(quant_row_sums, QuantRowSums)
CONSTANT(0, int, kFormat);  // or 0: the shape's

LAUNCH_BOUNDS(kRowSumThreads, 1);

DEVICE void run() {
    await_inputs();
    const int format = kFormat > 0 ? kFormat : int(a.w.shape.format), bias = quant_traits(format).bias;
    const int groups = a.w.shape.cols / kGroupCols, all_groups = a.heads * groups;
    const int index = (block_y() * kRowSumThreads + thread_index()) / a.splits,
              part = thread_index() % a.splits;
    const int head = min(index, all_groups - 1) / groups, group = index % groups;
    const bool is_embedding = !IS_SET(a.x.data);
    const int first_row = is_embedding ? AT(a.batch, block_x()).token : head * a.head_rows + a.first_row;
    Floats x = is_embedding ? a.x.data : row_of(a.x, block_x()) + head * (a.x.cols / a.heads);
    vec4 sums[8];
    UNROLLED (i, 8) sums[i] = vec4(0.0f);
    ROLLED for (int row = part; row < a.rows; row += a.splits) {
        QuantRow from = {weight_row(a.w.shape, a.w.first, 0, first_row + row), a.codebooks, a.tensor_scale,
                         1};
        const QuantGroup g = decode_group(format, from, group, false);
        const float factor = AT_OR(Floats, x, row, a.embedding_scale);
        UNROLLED (i, 8) sums[i] = multiply_add(QUANT_VALUES(g, i, bias), factor, sums[i]);
    }
    ROLLED for (int mask = 1; mask < a.splits; mask *= 2) UNROLLED (i, 32) sums[i / 4][i % 4] +=
        exchange_in_block(sums[i / 4][i % 4], mask);
    if (part > 0 || index >= all_groups) return;
    Floats y = row_of(a.y, block_x()) + (head * (a.y.cols / a.heads) + group * kGroupCols);
    UNROLLED (i, 8) store_some(y, 4 * i, kGroupCols, sums[i]);
}
KERNEL_END
