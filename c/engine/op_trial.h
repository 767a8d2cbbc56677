// One op on a GPU and on the CPU, with the same made-up weights, inputs and state.
#pragma once

#include "device/machine.h"

namespace spillway {

// Which of the kernels that an op can take are tried.
struct TrialShape {
    int64_t rows;
    bool has_mailbox = false;  // for routed experts, which must then give the CPU's bits
};

// The same for ops that take the same kernels. Empty for one that takes none of its own.
std::string trial_key(const Op& op);

// The op was recorded for one span of `shape.rows` rows, and no address of it is used. A failure is the
// GPU's.
Status try_op(Machine& machine, const Device& gpu, const Op& op, const TrialShape& shape, bool* agrees);

}  // namespace spillway
