#pragma once

#include <algorithm>
#include <cmath>
#include <span>

namespace spillway {

// Turns logits into log-probabilities.
inline void log_softmax(std::span<float> x) {
    const float top = *std::ranges::max_element(x);
    double sum = 0;
    for (const float logit : x) sum += std::exp(logit - top);
    const auto shift = float(top + std::log(sum));
    for (float& logit : x) logit -= shift;
}

}  // namespace spillway
