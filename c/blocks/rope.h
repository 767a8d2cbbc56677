// The frequencies of rotary positions, and the ways of stretching them over a longer context.
#pragma once

#include <vector>

#include "base/json.h"

namespace spillway {

struct Rope {
    std::vector<float> frequencies;  // one for each pair of columns
    float magnitude = 1;       // YaRN multiplies sine and cosine by this; a family applies or refuses it
    float softmax_factor = 1;  // DeepSeek's YaRN sharpens attention by this much
    int64_t context = 0;       // the positions that YaRN stretches over; else 0
};

// Where a config keeps the scaling: rope_parameters since transformers 5, and rope_scaling before.
Fields rope_section(const Fields& config);
double rope_theta(const Fields& config);

// `scaling` may be absent, or of the type default, linear, dynamic, llama3 or yarn. The dynamic type changes
// nothing within max_position_embeddings, which no context passes.
Rope make_rope(int64_t cols, double theta, const Fields& scaling, const Fields& config);

}  // namespace spillway
