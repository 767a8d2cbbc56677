// One op with made-up weights, inputs and state: to compare a GPU with the CPU, or to time either.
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

// The same for ops that take the same time.
std::string timing_key(Op op);

// The mean time of an op that was recorded for one span of `rows` rows, which begins at `position`. After a
// run that warms up, it runs for at least `least_seconds`. It must have no experts.
Status time_op(Machine& machine, const Device& device, Op op, int64_t rows, int64_t position,
               double least_seconds, double* seconds);

}  // namespace spillway
