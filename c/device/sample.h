// Choosing a token from a row of logits. Every step is either one float operation, rounded on its own and
// never fused, or a sum of integers, so every device chooses the same token from the same logits.
#pragma once

#include <cstdint>
#include <span>

namespace spillway {

// A token's weight is 2^(30 - depth), with depth = min((best logit - logit) * scale, kMaxDepth). With
// n = int(depth) and f = depth - n, that is 2^(30 - n) times this polynomial of f, by Horner's rule.
// Its mass is int(weight + 0.5f), so the deepest tokens have none.
constexpr float kHalvingSeries[] = {-0.000943504332f, 0.0092021618f, -0.0552940294f,
                                    0.240178898f,     -0.693143547f, 1};
constexpr int kTopWeightBits = 30;
constexpr float kMaxDepth = 32;

struct Adjustment {  // logit = (logit > 0 ? logit / penalty : logit * penalty) + offset
    int32_t id;
    float penalty, offset;
};

// What a row gives in place of a token.
constexpr int32_t kNotFinite = -1, kNothingAllowed = -2;

struct SampleRow {
    std::span<const float> logits;            // left as they are; all must be finite
    std::span<const Adjustment> adjustments;  // of distinct ids
    const uint32_t* allowed = nullptr;  // if not null, an id whose bit is clear has a logit of -infinity

    // log2(e) / temperature. 0 chooses the highest logit, the lowest id on a tie, and the rest is unused.
    float scale = 0;

    // The weights below a threshold lose their mass. It is the highest of these three:
    int64_t top_k = 0;  // the k-th largest weight, unless k is 0
    double top_p = 1;   // the highest that keeps max(1, ceil(top_p * M)) of the mass M that top-k has kept
    float min_p = 0;    // min_p * 2^30

    // The token is the first id at which the masses so far exceed floor(random * their sum / 2^64).
    uint64_t random = 0;
    int32_t* masses = nullptr;  // if not null, receives every token's mass

    // Speculative sampling. `draft` was drawn from the masses q with sum Q, and this row has the masses p
    // with sum P. The draft is accepted if acceptance * q[draft] * P < p[draft] * Q, in doubles. Otherwise
    // the token is drawn from the masses of the weights max(0, p - q * float(P / Q)). If those are all zero,
    // the token is the draft.
    const int32_t* draft_masses = nullptr;
    int32_t draft = 0;
    double acceptance = 0;  // uniform in [0, 1)
};

}  // namespace spillway
