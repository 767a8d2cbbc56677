#include "engine/sampler.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"

namespace spillway {

using Candidates = std::span<Candidate>;

static bool heavier(const Candidate& a, const Candidate& b) {
    return a.weight != b.weight ? a.weight > b.weight : a.id < b.id;
}

static double total_weight(Candidates candidates) {
    double total = 0;
    for (const Candidate& candidate : candidates) total += candidate.weight;
    return total;
}

static Candidates heaviest(Candidates candidates, size_t count) {
    if (count >= candidates.size()) return candidates;
    std::nth_element(candidates.begin(), candidates.begin() + int64_t(count), candidates.end(), heavier);
    return candidates.first(count);
}

// The fewest candidates that weigh `mass`, found by halving rather than sorting.
static Candidates nucleus(Candidates candidates, double mass) {
    size_t kept = 0;
    for (Candidates open = candidates; open.size() > 1;) {
        const Candidates half = heaviest(open, open.size() / 2);
        if (const double weight = total_weight(half); weight >= mass) {
            open = half;
        } else {
            mass -= weight;
            kept += half.size();
            open = open.subspan(half.size());
        }
    }
    return candidates.first(kept + 1);
}

int32_t sample(std::span<const float> logits, const Sampling& sampling, uint64_t counter,
               std::vector<Candidate>& scratch) {
    const auto best = std::ranges::max_element(logits);
    if (sampling.temperature == 0) return int32_t(best - logits.begin());

    constexpr double kNegligible = -40;  // e^-40 of the best: no draw of 53 bits could reach it
    scratch.clear();
    for (size_t id = 0; id < logits.size(); id++)
        if (const double exponent = (logits[id] - *best) / sampling.temperature; exponent > kNegligible)
            scratch.push_back({std::exp(float(exponent)), int32_t(id)});
    Candidates kept = sampling.top_k > 0 ? heaviest(scratch, size_t(sampling.top_k)) : scratch;
    if (sampling.top_p < 1) kept = nucleus(kept, sampling.top_p * total_weight(kept));
    kept = {kept.begin(), std::remove_if(kept.begin(), kept.end(),
                                         [&](const Candidate& c) { return c.weight < sampling.min_p; })};

    double draw = random_unit(sampling.seed, counter) * total_weight(kept);
    for (const Candidate& candidate : kept)
        if ((draw -= candidate.weight) < 0) return candidate.id;
    return kept.back().id;
}

}  // namespace spillway
