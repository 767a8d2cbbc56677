#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/random.h"

namespace spillway {

static Status check_range(const char* name, double value, double low, double high) {
    return value >= low && value <= high ? Status{} : fail("%s must be from %g to %g", name, low, high);
}

Status check_sampling(const Sampling& s, int64_t vocab) {
    TRY(check_range("temperature", s.temperature, 0, 100));
    TRY(check_range("top_k", double(s.top_k), 0, INFINITY));
    TRY(check_range("top_p", s.top_p, 0, 1));
    TRY(check_range("min_p", s.min_p, 0, 1));
    TRY(check_range("repetition_penalty", s.repetition_penalty, 0.01, 100));
    TRY(check_range("presence_penalty", s.presence_penalty, -100, 100));
    TRY(check_range("frequency_penalty", s.frequency_penalty, -100, 100));
    for (const LogitBias& entry : s.bias) {
        if (entry.id < 0 || entry.id >= vocab)
            return fail("logit_bias names token %d, outside the vocabulary of %ld", entry.id, vocab);
        TRY(check_range("logit_bias", entry.bias, -1e6, 1e6));
    }
    return {};
}

static float scale_of(const Sampling& sampling) {
    return sampling.temperature == 0 ? 0 : float(std::min(std::numbers::log2e / sampling.temperature, 1e30));
}

// `entry_of_id` is all -1, before and after.
static void list_adjustments(const Candidates& c, int64_t row, std::vector<int32_t>& entry_of_id,
                             std::vector<Adjustment>& list) {
    const Sampling& s = *c.sampling;
    const bool repeats = s.repetition_penalty != 1;
    const auto adjust = [&](int32_t id, double penalty, double first_offset, double offset) {
        if (id >= c.logits.cols) return;
        if (entry_of_id[id] < 0) {
            entry_of_id[id] = int32_t(list.size());
            list.push_back({id, float(penalty), float(first_offset)});
        }
        list[entry_of_id[id]].offset += float(offset);
    };
    list.clear();
    if (repeats || s.presence_penalty != 0 || s.frequency_penalty != 0)
        for (const std::span<const int32_t> answer : {c.text.subspan(c.prompt_tokens), c.drafts.first(row)})
            for (const int32_t id : answer)
                adjust(id, s.repetition_penalty, -s.presence_penalty, -s.frequency_penalty);
    for (const int32_t id : c.text.first(repeats ? c.prompt_tokens : 0))
        adjust(id, s.repetition_penalty, 0, 0);
    for (const LogitBias& entry : s.bias) adjust(entry.id, 1, 0, entry.bias);
    for (const Adjustment& entry : list) entry_of_id[entry.id] = -1;
}

static SampleRow describe_row(const Candidates& c, int64_t j, std::span<const Adjustment> adjustments) {
    const Sampling& s = *c.sampling;
    const int64_t position = std::ssize(c.text) + j;
    SampleRow row = {.logits = {row_of(c.logits, j), size_t(c.logits.cols)},
                     .adjustments = adjustments,
                     .allowed = c.allowed ? c.allowed + j * mask_words(c.logits.cols) : nullptr,
                     .scale = scale_of(s),
                     .top_k = s.top_k,
                     .top_p = s.top_p,
                     .min_p = float(s.min_p),
                     .random = random_bits(s.seed, random_counter(Purpose::token, position))};
    if (c.draft_masses && j < std::ssize(c.drafts)) {
        row.draft_masses = c.draft_masses + j * c.mass_stride;
        row.draft = c.drafts[j];
        row.acceptance = random_unit(s.seed, random_counter(Purpose::acceptance, position));
    }
    return row;
}

Status verify(const Device& device, Sampler& sampler, std::span<const Candidates> requests) {
    sampler.rows.clear();
    for (const Candidates& c : requests) {
        sampler.entry_of_id.resize(std::max(sampler.entry_of_id.size(), size_t(c.logits.cols)), -1);
        for (int64_t j = 0; j < c.logits.rows; j++) {
            if (sampler.adjustments.size() == sampler.rows.size()) sampler.adjustments.emplace_back();
            std::vector<Adjustment>& adjustments = sampler.adjustments[sampler.rows.size()];
            list_adjustments(c, j, sampler.entry_of_id, adjustments);
            sampler.rows.push_back(describe_row(c, j, adjustments));
        }
    }
    sampler.tokens.resize(sampler.rows.size());
    TRY(device.table->sample(device.self(), sampler.rows, sampler.tokens.data()));

    sampler.verdicts.clear();
    const int32_t* tokens = sampler.tokens.data();
    for (const Candidates& c : requests) {
        const auto accepts = [&](int64_t j) { return j < std::ssize(c.drafts) && tokens[j] == c.drafts[j]; };
        int64_t kept = 0;
        while (kept + 1 < c.logits.rows && accepts(kept)) kept++;
        sampler.verdicts.push_back({kept, tokens[kept], accepts(kept)});
        tokens += c.logits.rows;
    }
    return {};
}

SampleRow draft_row(const Sampling& sampling, int64_t position, std::span<const float> logits,
                    int32_t* masses) {
    return {.logits = logits,
            .scale = masses ? scale_of(sampling) : 0,
            .random = random_bits(sampling.seed, random_counter(Purpose::draft, position)),
            .masses = masses};
}

float log_probabilities(std::span<const float> logits, int32_t id, std::span<Logprob> likeliest) {
    const float best = std::ranges::max(logits);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - best);
    const auto logprob = [&, log_total = float(std::log(total))](size_t i) {
        return logits[i] - best - log_total;
    };

    std::ranges::fill(likeliest, Logprob{0, -INFINITY});
    for (size_t i = 0; i < logits.size() && !likeliest.empty(); i++) {
        if (logprob(i) <= likeliest.back().logprob) continue;
        likeliest.back() = {int32_t(i), logprob(i)};
        for (size_t at = likeliest.size() - 1; at > 0 && likeliest[at].logprob > likeliest[at - 1].logprob;
             at--)
            std::swap(likeliest[at], likeliest[at - 1]);
    }
    return logprob(id);
}

}  // namespace spillway
