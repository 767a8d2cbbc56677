// x[h] W in float32. A thread has a unit of one head's columns for kTokens tokens.
#include "backend/gpu/kernels/any_format.h"
#include "backend/gpu/kernels/gemm.h"
#include "backend/gpu/kernels/wide_exchange.h"

KERNEL_BEGIN(transposed_gemm, TransposedGemm)
CONSTANT(0, Format, kFormat);
CONSTANT(1, bool, kAligned);  // as for load_any_unit
CONSTANT(2, int, kTokens);
#include "backend/gpu/kernels/decoders.h"

CONST int kThreads = 256, kFours = kUnitCols / 4, kBatch = !kAligned ? 1 : kTokens > 1 ? 2 : 6;
LAUNCH_BOUNDS(kThreads, 1);

Floats x[kTokens];
vec4 sums[kTokens * kFours];

DEVICE void add_rows(int first_row, int part, int unit) {
    ROLLED for (int first = part; first < a.rows; first += kBatch * a.splits) {
        Unit w[kBatch];
        float inputs[kBatch * kTokens];
        UNROLLED (b, kBatch) {
            const int row = min(first + b * a.splits, a.rows - 1);
            w[b] = load_any_unit(a.w.shape, weight_row(a.w.shape, a.w.first, a.w.phase, first_row + row),
                                 unit, kAligned);
            UNROLLED (t, kTokens)
                inputs[b * kTokens + t] = first + b * a.splits < a.rows ? AT(x[t], row) : 0.0f;
        }
        UNROLLED (b, kBatch)
            UNROLLED (t, kTokens) {
                const float factor = inputs[b * kTokens + t] * scale_value(kFormat, w[b].scale);
                UNROLLED (j, kFours)
                    sums[t * kFours + j] = multiply_add(decode_floats(w[b], j), factor, sums[t * kFours + j]);
            }
    }
}

DEVICE void run() {
    prepare_levels();
    const int cols = a.w.shape.cols, units = (cols + kUnitCols - 1) / kUnitCols, all_units = a.heads * units;
    const int index = (block_y() * kThreads + thread_index()) / a.splits, part = thread_index() % a.splits;
    const int head = min(index, all_units - 1) / units, unit = index % units, first = block_x() * kTokens;
    const int first_row = head * a.head_rows + a.first_row;
    for (int row = part; kStartsEarly && kAligned && kTokens == 1 && unit % 8 == 0 && row < a.rows;
         row += a.splits)
        prefetch(weight_row(a.w.shape, a.w.first, a.w.phase, first_row + row).codes + unit * 16);
    await_inputs();
    UNROLLED (t, kTokens) x[t] = row_of(a.x, min(first + t, a.x.rows - 1)) + head * (a.x.cols / a.heads);
    UNROLLED (i, kTokens * kFours) sums[i] = vec4(0.0f);
    add_rows(first_row, part, unit);
    UNROLLED (i, kTokens * kFours) {
        const int token = first + i / kFours;
        vec4 y = sums[i];
        UNROLLED (step, 4)
            UNROLLED (j, 4)
                if (1 << step < a.splits) y[j] += exchange_in_block(y[j], 1 << step);
        if (part == 0 && index < all_units && token < a.y.rows)
            store_some(row_of(a.y, token) + head * (a.y.cols / a.heads), unit * kUnitCols + i % kFours * 4,
                       cols, y * float(kGrowth));
    }
}
KERNEL_END
