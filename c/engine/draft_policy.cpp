#include "engine/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace spillway {

double chance(const AcceptanceRates& rates, int of_class) {
    double estimate = 0;
    for (int c = 0; c <= of_class; c++) estimate = (rates.hits[c] + estimate) / (rates.trials[c] + 1);
    return estimate;
}

double corrected_chance(double by_depth, const AcceptanceRates& rates, int of_class) {
    constexpr double kPriorHits = 4;
    return std::min(1.0,
                    by_depth * (rates.hits[of_class] + kPriorHits) / (rates.trials[of_class] + kPriorHits));
}

void tally(AcceptanceRates& rates, int of_class, bool hit, double trials) {
    constexpr double kMemory = 0.97;
    rates.hits[of_class] = kMemory * rates.hits[of_class] + hit;
    rates.trials[of_class] = kMemory * rates.trials[of_class] + trials;
}

// A size starts from the fastest of its first samples: its first step faults pages in, and a GPU records a
// graph in its second.
constexpr int64_t kFirstSamples = 3;
constexpr int64_t kFreshSteps = 256;

static bool is_known(const StepCosts& costs, int64_t rows) {
    return rows < std::ssize(costs.sizes) && costs.sizes[rows].samples >= kFirstSamples &&
           costs.steps - costs.sizes[rows].last_step < kFreshSteps;
}

void note_step(StepCosts& costs, int64_t rows, double seconds) {
    costs.sizes.resize(std::max(costs.sizes.size(), size_t(rows + 1)));
    StepCosts::Size& size = costs.sizes[rows];
    const double factor = std::log(std::max(seconds, 1e-9)) - costs.level;
    if (size.samples < kFirstSamples) {
        size.factor = size.samples == 0 ? factor : std::min(size.factor, factor);
    } else if (!is_known(costs, rows)) {
        size.factor = (size.factor + factor) / 2;
        size.samples = kFirstSamples;
    } else {
        const double surprise = std::clamp(factor - size.factor, -0.7, 0.7);
        size.factor += surprise * std::max(1 / double(size.samples), 0.03);
        costs.level += surprise * 0.1;
    }
    size.samples++;
    size.last_step = ++costs.steps;
}

double step_seconds(const StepCosts& costs, int64_t rows) {
    const auto measured = [&](int64_t size) { return std::exp(costs.level + costs.sizes[size].factor); };
    int64_t below = rows, above = rows;
    while (below > 0 && !is_known(costs, below)) below--;
    while (above < std::ssize(costs.sizes) && !is_known(costs, above)) above++;
    const bool has_above = is_known(costs, above);
    if (below == rows) return measured(rows);
    if (below > 0 && has_above)
        return std::lerp(measured(below), measured(above), double(rows - below) / double(above - below));
    if (has_above) return measured(above) * double(rows) / double(above);
    return rows <= 2 * below ? measured(below) * std::pow(double(rows) / double(below), 0.25) : INFINITY;
}

DraftChoice choose_draft_count(const StepCosts& costs, int64_t requests, std::span<const double> survivals,
                               double drafting_seconds) {
    constexpr double kLeastSurvival = 0.1;  // below it, the gain is smaller than the noise in the costs
    constexpr double kDiscount = 0.9;       // a narrow win is not worth the risk
    auto tokens = double(requests);
    DraftChoice best = {0, tokens / (step_seconds(costs, requests) + drafting_seconds)};
    for (int64_t drafts = 1; drafts <= std::ssize(survivals) && survivals[drafts - 1] >= kLeastSurvival;
         drafts++) {
        tokens += kDiscount * survivals[drafts - 1];
        const double rate = tokens / (step_seconds(costs, requests + drafts) + drafting_seconds);
        if (rate > best.tokens_per_second) best = {drafts, rate};
    }
    return best;
}

}  // namespace spillway
