// How long a plan should take to read a prompt, from the rates of its devices' kernels.
#pragma once

#include <map>

#include "bench/calibration.h"
#include "bench/prompt_work.h"

namespace spillway {

struct DeviceRates {
    double read_rate = 0, bus_rate = 0;  // bytes a second
    std::map<KernelKey, double> flop_rates = {};
};

struct PromptRates {
    std::vector<DeviceRates> devices;  // as in the machine
    double drive_rate = 0;
    std::vector<double> rank_speeds = {};  // of each rank's CPU over rank 0's; empty if they are alike
};

// Times the heaviest op of each key, on each device that the plan uses, or remembers its rate.
Status measure_prompt_rates(Machine& machine, const Model& model, const Plan& plan,
                            const std::string& cache_folder, const Monitor& monitor, PromptRates* rates);

// For a prompt of so many tokens from an empty context; infinite if a rate is missing.
double expected_prompt_seconds(const Model& model, const Plan& plan, const PromptRates& rates,
                               int64_t tokens);

}  // namespace spillway
