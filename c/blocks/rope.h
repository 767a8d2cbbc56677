// The frequencies of rotary positions, and the ways of stretching them over a longer context.
#pragma once

#include <vector>

#include "base/json.h"

namespace spillway {

struct Rope {
    std::vector<float> frequencies;  // one for each pair of columns
    float softmax_factor = 1;        // DeepSeek's YaRN sharpens attention by this much
};

// Where a config keeps the scaling: rope_parameters since transformers 5, and rope_scaling before.
Fields rope_section(const Fields& config);
double rope_theta(const Fields& config);

// `scaling` may be absent, or of the type default or `supported`, which is llama3 or yarn.
Rope make_rope(int64_t cols, double theta, const Fields& scaling, std::string_view supported);

}  // namespace spillway
