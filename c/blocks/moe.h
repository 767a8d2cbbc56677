// What families share of their gated MLPs: dense, shared or routed.
#pragma once

#include "base/json.h"
#include "device/job.h"
#include "step/step.h"
#include "store/binder.h"

namespace spillway {

// The keys that DeepSeek's configs have, and GLM's after them. The config must name this scoring, if any.
Routing deepseek_routing(const Fields& f, Scoring scoring, int64_t experts);

struct MlpNames {
    const char *gate = "gate_proj", *up = "up_proj", *down = "down_proj";
};

Expert bind_mlp(Binder& b, const std::string& prefix, int64_t width, int64_t hidden, MlpNames names = {},
                Listed listed = {});

// PREFIX0., PREFIX1. and so on.
std::vector<Expert> bind_experts(Binder& b, const std::string& prefix, int64_t count, int64_t width,
                                 int64_t hidden, MlpNames names = {}, Listed listed = {});

// Like bind_experts, unless the checkpoint has the experts stacked in PREFIXgate_up_proj and PREFIXdown_proj.
std::vector<Expert> bind_experts_of_either_layout(Binder& b, const std::string& prefix, int64_t count,
                                                  int64_t width, int64_t hidden, Listed listed,
                                                  bool lists_stacked);

// Routed experts beside a shared one. Either may be missing, so a dense MLP is one too.
struct Mixture {
    Routing routing;
    Activation activation, shared_activation;
    Weight router;  // [experts, D]
    Vector bias;    // or
    const uint8_t* experts_of_token;
    std::vector<Expert> experts;
    Expert shared;
    Weight shared_gate;  // [1, D]; without rows if the shared expert always counts in full
};

Tensor run_mixture(Step& s, const Tensor& x, const Mixture& w);

}  // namespace spillway
