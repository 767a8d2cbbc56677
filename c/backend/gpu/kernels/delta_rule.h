#ifndef SPILLWAY_KERNELS_DELTA_RULE_H
#define SPILLWAY_KERNELS_DELTA_RULE_H

#include "backend/gpu/kernels/operands.h"

NAMESPACE_BEGIN

CONST int kDeltaThreads = 512;

ARGUMENTS(DeltaRule) {  // as DeltaRuleOp
    LaunchOrder order;
    BatchRows spans;  // the first row of each
    GpuTensor y, q, k, v, decay, beta;
    Floats decay_bias, a_log;
    float lower_bound;
    int64_t offset_bytes, log_offset_bytes;
    int heads, dim, log_rows;
    int short_rows;  // a span of up to so many is taken row by row
    int shares;      // blocks that divide a head's columns among them; 1 if any span is speculative
};

NAMESPACE_END
#endif
