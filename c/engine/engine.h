// A model on a machine, running steps within a plan.
#pragma once

#include "engine/plan.h"
#include "state/sequence.h"

namespace spillway {

struct PassCounts {
    int64_t prefill = 0;         // passes that had prompt rows
    int64_t indexer_slices = 0;  // the most that one indexer call took
};

struct Engine {
    const Model* model = nullptr;  // borrowed, as is the machine
    Plan plan;
    Monitor monitor;
    PagePool pages;
    Supply supply;  // used if the plan streams
    Chain chain;
    Mapping activations, logits, scores, keys;
    Step step;
    PassCounts counts;

    std::vector<Span> spans;  // of the step in progress
    std::vector<PassRequest> requests;
    std::vector<int32_t> tokens, output_rows;  // of the pass in progress
};

// Refuses a plan that does not fit.
Status engine_open(Machine& machine, const Model& model, const Plan& plan, const Monitor& monitor,
                   Engine* engine);

// Reads in what a plan that maps the weights leaves in RAM, if that much is free.
Status engine_preload(const Engine& engine);

// Fails unless the tokens are in the vocabulary and fit the context. Steps take that for granted.
Status check_prompt(const Engine& engine, std::span<const int32_t> tokens);

enum class Outputs { none, last, all };

struct Feed {
    Sequence* sequence;
    std::span<const int32_t> tokens;
    Outputs outputs = Outputs::last;
    bool tentative = false;
};

// The place of a step in a longer prefill, for reporting progress layer by layer.
struct PrefillProgress {
    int64_t done_tokens = 0, total_tokens = 0;
};

// Appends each feed to its sequence, in as many forward passes as the prefill workspace asks for. `logits`
// has the wanted rows in order, until the next step. After a failure or a cancellation, each sequence is as
// it was if its state can go back, and else empty.
Status engine_step(Engine& engine, std::span<const Feed> feeds, Tensor* logits, PrefillProgress prefill = {});

}  // namespace spillway
