// Sampling tokens and verifying drafts. A plain decode step is a verification of no drafts.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "device/device.h"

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

    // For ids in the prompt or the answer: it divides a logit above 0, and multiplies any other.
    double repetition_penalty = 1;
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

// Fails, naming the setting, unless each is in its range.
Status check_sampling(const Sampling& sampling, int64_t vocab);

constexpr int64_t mask_words(int64_t vocab) { return ceil_div(vocab, 32); }

// One request's rows of a step. Row j follows the text and j drafts, and judges the next draft if there is
// one.
struct Candidates {
    const Sampling* sampling;
    std::span<const int32_t> text;  // the prompt and the answer so far
    int64_t prompt_tokens;
    Tensor logits;                      // of the ids that may be chosen
    std::span<const int32_t> drafts;    // at least one for each row but the first
    const uint32_t* allowed = nullptr;  // [rows, mask_words]

    // The distribution that each draft was drawn from. If null, a draft is accepted if it equals the token
    // that its row draws, so that the text does not depend on the drafts.
    const int32_t* draft_masses = nullptr;
    int64_t mass_stride = 0;
};

struct Verdict {
    int64_t correct_len;  // the drafts that are kept
    int32_t bonus;        // the token after them; or kNotFinite or kNothingAllowed
    bool cut;             // the bonus is an accepted draft that had no row of its own
};

struct Sampler {  // it only saves allocations
    std::vector<SampleRow> rows;
    std::vector<int32_t> tokens, entry_of_id;
    std::vector<std::vector<Adjustment>> adjustments;
    std::vector<Verdict> verdicts;
};

// All the rows go to the device at once. Leaves a verdict for each request in the sampler.
Status verify(const Device& device, Sampler& sampler, std::span<const Candidates> requests);

// The random numbers of a position are independent of one another.
enum class Purpose : uint64_t { token, acceptance, draft };

constexpr uint64_t random_counter(Purpose purpose, int64_t position) {
    return uint64_t(purpose) << 32 | uint64_t(position);
}

// Draws the draft for `position` at the request's temperature, or takes the likeliest if `masses` is null.
SampleRow draft_row(const Sampling& sampling, int64_t position, std::span<const float> logits,
                    int32_t* masses);

// Returns the log-probability of `id`, and fills `likeliest` in order.
float log_probabilities(std::span<const float> logits, int32_t id, std::span<Logprob> likeliest);

}  // namespace spillway
