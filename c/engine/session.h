// One conversation's state. Give it the whole prompt every time; it finds what it need not recompute.
#pragma once

#include "engine/engine.h"
#include "engine/sampler.h"

namespace spillway {

struct Session {
    Engine* engine = nullptr;  // borrowed
    Sequence live;
    Sequence checkpoint;  // the end of the last prompt, if the plan has room
    std::vector<float> checkpoint_logits;
    std::vector<Candidate> candidates;
};

Status session_open(Engine& engine, Session* session);

enum class Finish { stop, length, context };

struct Statistics {
    int64_t prompt_tokens = 0, cached_tokens = 0, generated_tokens = 0;
    int64_t decode_steps = 0;
    double prefill_seconds = 0, decode_seconds = 0;
    Finish finish = Finish::length;
};

double prefill_rate(const Statistics& statistics);  // tokens a second
double decode_rate(const Statistics& statistics);

struct Generation {
    Sampling sampling;
    int64_t max_tokens = INT64_MAX;
    int64_t vocab = INT64_MAX;  // ids from here on have no token, and are never chosen
    std::span<const int32_t> stop_ids;
    // Gets every generated id, the stop token too. A failure ends the generation.
    Status (*on_token)(void* context, int32_t id) = nullptr;
    void* context = nullptr;
};

// `statistics` says how far it got, even on failure. The prompt is never cut: one too long is an error.
Status generate(Session& session, std::span<const int32_t> prompt, const Generation& generation,
                Statistics* statistics);

}  // namespace spillway
