// Choosing the next token.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spillway {

struct LogitBias {
    int32_t id;
    float bias;
};

// In this order: the penalties and the bias, the mask, the temperature, top-k, top-p, min-p. Each filter
// keeps every token that ties with the last one that it needs.
struct Sampling {
    double temperature = 0;  // 0 is greedy: the highest logit, the lowest id on a tie
    int64_t top_k = 0;       // 0 keeps all
    double top_p = 1;
    double min_p = 0;
    uint64_t seed = 0;  // with a token's position, it alone decides the random number

    double repetition_penalty =
        1;  // for ids in the prompt or the answer: divides a logit above 0, else multiplies
    double presence_penalty = 0;   // subtracted for ids in the answer
    double frequency_penalty = 0;  // subtracted for each time that an id is in the answer
    std::vector<LogitBias> bias;   // added
};

constexpr int64_t kMaxAlternatives = 20;

// By the model's own distribution, before anything in Sampling or a mask applies.
struct Logprob {
    int32_t id;
    float logprob;
};

struct Candidate {
    float weight;
    int32_t id;
};

// The random number comes from the seed and `counter` alone. `scratch` only saves allocations.
int32_t sample(std::span<const float> logits, const Sampling& sampling, uint64_t counter,
               std::vector<Candidate>& scratch);

}  // namespace spillway
