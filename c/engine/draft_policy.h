// Whether drafts pay: how often they have been right, and what a step of so many rows has been costing.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spillway {

// How often DSpark's first, second and third drafts are kept, as published.
constexpr double kPublishedAcceptance[] = {0.76, 0.56, 0.31};

// The outcomes of recent drafts, in ordered classes such as depths. A class's estimate starts from that of
// the class below it, and the lowest's from 0.
struct AcceptanceRates {
    static constexpr int kClasses = 16;
    double hits[kClasses] = {}, trials[kClasses] = {};
};

double chance(const AcceptanceRates& rates, int of_class);
void tally(AcceptanceRates& rates, int of_class, bool hit, double trials = 1);

// A draft's chance by its depth, times its class's ratio of actual to expected hits. For this, `rates` must
// be tallied with each draft's chance by depth as its `trials`.
double corrected_chance(double by_depth, const AcceptanceRates& rates, int of_class);

// A step's time is a level, which drifts with the context and the caches, times a factor for its rows.
// Both are kept as logarithms.
struct StepCosts {
    struct Size {
        double factor = 0;
        int64_t samples = 0, last_step = 0;
    };
    std::vector<Size> sizes;  // by rows
    double level = 0;
    int64_t steps = 0;
};

void note_step(StepCosts& costs, int64_t rows, double seconds);

// A size that has not been timed lately gets an optimistic guess, so that it is tried if it may pay. The
// result is infinite beyond twice the largest size that has been timed.
double step_seconds(const StepCosts& costs, int64_t rows);

struct DraftChoice {
    int64_t drafts;
    double tokens_per_second;
};

// How many drafts to verify beside a row for each request. `survivals` are the chances that each is kept, in
// descending order, and `drafting_seconds` is what they take to make.
DraftChoice choose_draft_count(const StepCosts& costs, int64_t requests, std::span<const double> survivals,
                               double drafting_seconds);

}  // namespace spillway
