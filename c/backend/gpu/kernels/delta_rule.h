#pragma once

#include "backend/gpu/kernels/launch.h"

namespace spillway {

struct DeltaRule {
    LaunchOrder order;
    const Span* spans;
    DeltaRuleOp op;
};

Launch delta_rule(const DeltaRule& a, int64_t spans);

}  // namespace spillway
