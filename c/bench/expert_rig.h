// The expert service without a model, for calls whose inputs and results lie on the host.
#pragma once

#include "experts/service.h"

namespace spillway {

struct RigSettings {
    int64_t rows, top_k;  // the most in a call
    bool exact = false;
    int64_t cache_bytes = INT64_MAX;  // on each GPU
    Monitor monitor = {};
};

struct ExpertRig {
    ExpertService service;
    Mapping outputs;
};

// `devices` ends with the CPU, and the rig borrows them. A GPU that cannot reserve its workspace is left out.
Status rig_open(Pool& pool, std::span<const Device> devices, std::span<const std::span<const Expert>> layers,
                const RigSettings& settings, ExpertRig* rig);

// From now on the first GPU takes every expert, and uploads those that it lacks.
void give_all_to_gpu(ExpertRig& rig);

Status rig_call(ExpertRig& rig, const ExpertCall& call);

}  // namespace spillway
