// A model on a machine: plans its memory once, then runs steps.
#pragma once

#include "engine/machine.h"
#include "models/model.h"
#include "state/sequence.h"

namespace spillway {

constexpr int64_t kDefaultContext = 131072;

struct EngineSettings {
    bool exact = false;
    int64_t context = 0;      // 0: kDefaultContext, or the model's limit if that is lower
    int64_t step_rows = 0;    // the most rows in a step; 0: as many as pay
    int64_t sequences = 1;    // that are alive at once, checkpoints included
    bool all_logits = false;  // a step may ask for every row's logits, not only one a sequence
};

// How a model must be opened for these settings.
inline StateLayout state_for(const EngineSettings& settings) {
    return {.cache_format = settings.exact ? Format::f32 : Format::f16};
}

struct Engine {
    const Model* model = nullptr;  // borrowed, as is the machine
    Monitor monitor;
    int64_t step_rows = 0;
    int64_t weight_bytes_per_token = 0;
    PagePool pages;
    Chain chain;
    Mapping workspace;
    Step step;

    std::vector<Span> spans;  // of the step in progress
    std::vector<int32_t> tokens, output_rows;
};

Status engine_open(Machine& machine, const Model& model, const EngineSettings& settings,
                   const Monitor& monitor, Engine* engine);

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

// Appends each feed to its sequence. `logits` has the wanted rows in order, until the next step.
// After a failure or a cancellation, each sequence is as it was if its state can go back, and else empty.
Status engine_step(Engine& engine, std::span<const Feed> feeds, Tensor* logits, PrefillProgress prefill = {});

}  // namespace spillway
