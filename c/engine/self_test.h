// The first time that a build meets a GPU and its driver, each kernel that the model needs is held against
// the CPU.
#pragma once

#include "device/machine.h"
#include "models/family.h"

namespace spillway {

// What disagrees is declined, with one notice for each GPU: a fast kernel gives way to the plain one, and
// where that is wrong the GPU keeps only experts, or leaves the machine. Verdicts are remembered in `folder`,
// unless that is empty. The network is bound to a checkpoint.
void test_gpus(Machine& machine, const Network& network, bool exact, const std::string& folder,
               const Monitor& monitor);

}  // namespace spillway
