// The speeds that `plan` expects, on this machine or on a described one.
#pragma once

#include "app/app.h"

namespace spillway {

// All 0 if the plan does not fit.
struct Forecast {
    Rates rates;
    double decode_rate = 0;     // tokens a second
    int64_t prompt_tokens = 0;  // of a coding agent's first request, or as many as the context holds
    double prompt_seconds = 0;  // 0 if a rate could not be measured
};

inline double prefill_rate(const Forecast& forecast) {
    return forecast.prompt_seconds > 0 ? double(forecast.prompt_tokens) / forecast.prompt_seconds : 0;
}

// From rates that are measured once, and then remembered.
Status forecast_here(const App& app, Machine& machine, const Model& model, const Plan& plan,
                     Forecast* forecast);

// The first machine, kept within --ram, --vram and --gpu-layers.
Rig within_options(Rig rig, const Options& options);

// Makes the plan too, as plan_with_head does. `first` is the rig's first machine.
Status forecast_rig(const Rig& rig, const Machine& first, const ModelConfig& config,
                    const std::string& folder, PlanSettings settings, const Monitor& monitor, Model& model,
                    Plan* plan, Forecast* forecast);

}  // namespace spillway
