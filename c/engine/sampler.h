// Choosing the next token.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spillway {

// The filters apply in this order, after the temperature.
struct Sampling {
    double temperature = 0;  // 0 is greedy: the highest logit, the lowest id on a tie
    int64_t top_k = 0;       // 0 keeps all
    double top_p = 1;
    double min_p = 0;
    uint64_t seed = 0;
};

struct Candidate {
    float weight;
    int32_t id;
};

// The random number comes from the seed and `counter` alone. `scratch` only saves allocations.
int32_t sample(std::span<const float> logits, const Sampling& sampling, uint64_t counter,
               std::vector<Candidate>& scratch);

}  // namespace spillway
