// From ops to tasks for the schedule. The same walk without a schedule measures the scratch that they need.
#pragma once

#include "backend/gpu/gpu.h"
#include "device/operands.h"

namespace spillway {

struct Lowering {
    const BatchView& batch;
    Builder builder = {};
    const Bus* bus = nullptr;
    bool is_worst_case = false;  // it measures for any batch, in the builder's arithmetic

    bool runs() const { return builder.schedule != nullptr; }
};

Footprint footprint_of(const Lowering& l, const Operands& operands);

template <class SomeOp>
Footprint footprint_of(const Lowering& l, SomeOp op) {
    const Operands operands = operands_of(op);
    return footprint_of(l, operands);
}

inline Builder& builder_for(Lowering& l, const Tensor& x) {
    // The head of a long pass often has only a row for each span.
    if (!l.is_worst_case) l.builder.many_tokens = !l.batch.is_short && x.rows > std::ssize(l.batch.spans);
    return l.builder;
}

// lower.cpp
void lower(Lowering& l, const ScaleOp& op);
void lower(Lowering& l, const RmsNormOp& op);
void add_rope(Lowering& l, const RopeOp& op, bool backwards);

// lower_attention.cpp
void lower(Lowering& l, const AttentionOp& op);
void lower(Lowering& l, const SparseAttentionOp& op);
void lower(Lowering& l, const IndexerOp& op);
void lower(Lowering& l, const DeltaRuleOp& op);

// lower_experts.cpp
void lower(Lowering& l, const ExpertsOp& op);
void lower(Lowering& l, const DispatchOp& op);
void lower(Lowering& l, const CombineOp& op);
void lower(Lowering& l, const SumPairsOp& op);

}  // namespace spillway
