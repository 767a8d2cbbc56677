// Kimi Delta Attention: linear attention whose state forgets channel by channel.
#pragma once

#include "base/json.h"
#include "state/layout.h"
#include "step/step.h"
#include "store/binder.h"

namespace spillway {

struct KdaConfig {
    int64_t heads;  // H
    int64_t dim;    // d
    int64_t taps;
    float lower_bound;  // of the log decay; 0 selects the unbounded formula
    bool full_rank_gate;
    float eps;
    bool lists_like_kimi = true;  // synth writes a padded A_log, and float32 convolutions and norm
};

struct ConvProjection {
    Weight proj;  // [H d, D]
    Vector taps;  // [H d, taps]
    Ring history;
};

struct Kda {
    ConvProjection q, k, v;
    Weight decay_a, decay_b;  // [d, D], [H d, d]
    Weight beta;              // [H, D]
    Weight gate, gate_b;      // [H d, D]; or of low rank, [d, D] and [H d, d]
    Weight out;               // [D, H d]
    Vector decay_bias, a_log, out_norm;
    Recurrent state;
};

// `f` is linear_attn_config.
KdaConfig kda_config(const Fields& f, float eps);
Kda bind_kda(Binder& b, StateLayout& state, const std::string& prefix, const KdaConfig& c, int64_t hidden);
Tensor kda(Step& s, const Tensor& x, const Kda& w, const KdaConfig& c);

}  // namespace spillway
