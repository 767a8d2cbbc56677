// Where an attention kernel leaves a query's sums: in y, or as one chunk's partial result.
#ifndef SPILLWAY_KERNELS_ATTENTION_RESULTS_H
#define SPILLWAY_KERNELS_ATTENTION_RESULTS_H

#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/device.h"

DEVICE_CODE_BEGIN

DEVICE Floats result_of(IN(Attention) a, int row, int head, int chunk) {
    return IS_SET(a.partials) ? partial_of(a, row, head, chunk) : row_of(a.y, row) + head * a.value_cols;
}

DEVICE float sink_of(IN(Attention) a, int head) { return AT_OR(Floats, a.sinks, head, -INFINITY) * kLog2E; }

// `top` and `total` are the softmax's, for a softmax in base 2.
DEVICE float result_scale(IN(Attention) a, int head, float top, float total) {
    if (IS_SET(a.partials)) return 1.0f;
    return 1.0f / (total + exp2(sink_of(a, head) - top));
}

DEVICE void store_softmax(IN(Attention) a, Floats result, float top, float total) {
    if (!IS_SET(a.partials)) return;
    AT(result, a.value_cols) = top;
    AT(result, a.value_cols + 1) = total;
}

DEVICE_CODE_END
#endif
