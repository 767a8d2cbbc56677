#include "app/forecast.h"

#include <cmath>

namespace spillway {

static Forecast forecast_of(const Model& model, const Plan& plan, const Rates& rates,
                            const PromptRates& prompt_rates) {
    constexpr int64_t kAgentPromptTokens = 20000;
    const int64_t tokens = std::min(kAgentPromptTokens, plan.settings.context);
    const double seconds = expected_prompt_seconds(model, plan, prompt_rates, tokens);
    return {rates, expected_decode_rate(plan, rates), tokens, std::isfinite(seconds) ? seconds : 0};
}

Status forecast_here(const App& app, Machine& machine, const Model& model, const Plan& plan,
                     Forecast* forecast) {
    if (!plan.fits.ok()) return {};
    const std::string folder = cache_folder(app.environment);
    Rates rates;
    PromptRates prompt_rates;
    TRY(calibrate(machine, model, plan, folder, Recall::remembered, app.monitor, &rates));
    const Status measured = measure_prompt_rates(machine, model, plan, folder, app.monitor, &prompt_rates);
    if (!measured.ok()) notice(app.monitor, "the speed of prompts is unknown: " + measured.message);
    *forecast = forecast_of(model, plan, rates, prompt_rates);
    return {};
}

Rig within_options(Rig rig, const Options& options) {
    RigMachine& first = rig.machines[0];
    if (options.plan.ram_bytes) first.ram_bytes = std::min(first.ram_bytes, options.plan.ram_bytes);
    for (size_t i = 0; RigGpu & gpu : first.gpus) {
        gpu.bytes = std::min(gpu.bytes, value_for_gpu(options.machine.vram_bytes, i, INT64_MAX));
        gpu.max_layers = value_for_gpu(options.machine.max_layers, i, INT64_MAX);
        i++;
    }
    return rig;
}

Status forecast_rig(const Rig& rig, const Machine& first, const ModelConfig& config,
                    const std::string& folder, PlanSettings settings, const Monitor& monitor, Model& model,
                    Plan* plan, Forecast* forecast) {
    settings.ram_bytes = rig.machines[0].ram_bytes;
    TRY(plan_with_head(first, config, folder, settings, monitor, model, plan));
    if (rig.machines.size() > 1) TRY(plan_with_rig(rig, model, first, settings, plan));
    if (plan->fits.ok())
        *forecast =
            forecast_of(model, *plan, rig_rates(rig.machines[0]), rig_prompt_rates(rig, model, *plan));
    return {};
}

}  // namespace spillway
