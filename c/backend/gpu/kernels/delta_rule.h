#ifndef SPILLWAY_KERNELS_DELTA_RULE_H
#define SPILLWAY_KERNELS_DELTA_RULE_H

#include "backend/gpu/kernels/operands.h"

NAMESPACE_BEGIN

CONST int kDeltaThreads = 256, kDeltaCols = 64;  // of a block

ARGUMENTS(DeltaRule) {  // as DeltaRuleOp
    LaunchOrder order;
    BatchRows spans;  // the first row of each
    GpuTensor y, q, k, v, decay, beta;
    Floats decay_bias, a_log;
    float lower_bound;
    int64_t offset_bytes, log_offset_bytes;
    int heads, dim, log_rows;
};

NAMESPACE_END
#endif
