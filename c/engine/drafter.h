// Guessing the next tokens: by looking the text's end up in the text, or with the model's draft head.
#pragma once

#include "engine/draft_policy.h"
#include "engine/engine.h"
#include "engine/sampler.h"

namespace spillway {

struct Proposal {
    std::vector<int32_t> tokens;
    std::vector<int> classes;  // for the rates: by the length of the match, or by the head's confidence
};

// What followed the longest, and then the latest, earlier occurrence of the text's end.
void look_up(std::span<const int32_t> text, int64_t count, Proposal* proposal);

struct Draft {  // of one request
    struct {
        Sequence* sequence;
        std::span<const int32_t> text;  // the sequence's tokens and one more
        const Sampling* sampling;
        int64_t vocab;
        int64_t room;  // the most drafts that may get rows
    } of = {};

    Proposal looked_up, predicted;
    std::span<const int32_t> tokens;  // the proposal that was chosen
    int64_t verified = 0;             // how many of them get rows
    const int32_t* masses = nullptr;  // [tokens, the model's vocab], if they were drawn
};

struct Drafter {
    AcceptanceRates lookups, depths, confidences;
    StepCosts costs;

    double first_seconds = 0, next_seconds = 0;  // the head's time for its first draft, and each further one
    // A paused head is probed for a small share of the time, and probed again at once while its first drafts
    // are right.
    int64_t free_probes = 0;
    double probe_seconds = 0;
    bool head_rests = false, head_has_failed = false;

    // These only save allocations.
    std::vector<Draft*> by_head;
    std::vector<Anchor> anchors;
    std::vector<SampleRow> rows;
    std::vector<int32_t> tokens;
    std::vector<std::pair<double, Draft*>> ranked;
    std::vector<double> survivals;
};

// Fills in the drafts of a step, giving at most `spare_rows` of them rows.
Status drafter_propose(Drafter& drafter, Engine& engine, std::span<Draft* const> drafts, int64_t spare_rows);

// For benchmarks: replaces the verdict by one in which the head's i-th draft is accepted with the probability
// acceptance[i], and later drafts never are.
Verdict replay_verdict(const Draft& draft, std::span<const double> acceptance, Verdict verdict);

// Compares both proposals with the tokens that the step emitted, so even a draft that got no row counts.
void drafter_learn(Drafter& drafter, const Draft& draft, std::span<const int32_t> emitted);

// For a step that read no prompt.
void drafter_note_step(Drafter& drafter, int64_t rows, double seconds);

}  // namespace spillway
