// The first time that a build runs on a GPU and its driver, each kernel that the model needs is compared with
// the CPU.
#pragma once

#include "device/machine.h"
#include "models/family.h"

namespace spillway {

// Turns off what disagrees, with one notice for each GPU. A wrong fast kernel is replaced by the plain one.
// If that is wrong too, the GPU runs only experts, or is removed from the machine. Verdicts are cached in
// `folder`, unless that is empty. The network must be bound to a checkpoint.
void test_gpus(Machine& machine, const Network& network, bool exact, const std::string& folder,
               const Monitor& monitor);

}  // namespace spillway
