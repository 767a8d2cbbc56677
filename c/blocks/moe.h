// What families share of their gated MLPs: dense, shared or routed.
#pragma once

#include "base/json.h"
#include "device/job.h"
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

}  // namespace spillway
