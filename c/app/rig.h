// Machines that are only described, for `plan --rig`.
#pragma once

#include "bench/prompt_time.h"
#include "engine/api.h"

namespace spillway {

struct RigGpu {
    int64_t bytes;
    double rate;  // bytes a second
    bool shares_ram = false;
    int64_t max_layers = INT64_MAX;
};

struct RigMachine {
    int64_t ram_bytes = 0;
    double ram_rate = 0, drive_rate = 3e9, bus_rate = 25e9;  // bytes a second
    double cpu_flops = 1e12, gpu_flops = 100e12;             // that a prompt's matmuls reach
    std::vector<RigGpu> gpus = {};
    int64_t count = 1;  // of such machines in the description. A Rig lists each of them
};

struct Rig {
    std::vector<RigMachine> machines;  // from rank 0
    LinkRates link = {100e-6, 1.17e9};
};

// Gives `machine` this CPU, and GPUs that can be planned for but run nothing. It borrows the description.
Status open_rig(const RigMachine& described, Machine* machine);

// The plan for a rig of several machines.
Status plan_with_rig(const Rig& rig, const Model& model, const Machine& first, PlanSettings settings,
                     Plan* plan);

// With only the first `gpus` of its GPUs.
Rates rig_rates(const RigMachine& described, size_t gpus = SIZE_MAX);
PromptRates rig_prompt_rates(const Rig& rig, const Model& model, const Plan& plan);

}  // namespace spillway
