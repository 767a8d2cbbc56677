// Measurements of the sampler, of drafts and of batches.
#pragma once

#include "bench/bench.h"
#include "engine/scheduler.h"

namespace spillway {

constexpr int64_t kSampledVocab = 129280;

// The GPU gives up what it had, and takes these logits as the results of a pass. It can sample so many rows
// at once.
Status make_resident(const Device& gpu, Bytes logits, int64_t rows, int64_t vocab);

struct SamplerTiming {
    const char* logits;
    int64_t rows;
    double seconds;
};

// Top-p 0.95 through `verify`, on logits in the device's own memory. The cases take turns, and the medians
// count. A GPU gives up what it had as the device of layers.
Status bench_sampler(const Device& device, const Monitor& monitor, std::vector<SamplerTiming>* timings);

struct DraftTiming {
    int64_t drafts;  // as in PlanSettings
    double off_tok_s, draft_tok_s, speedup;
    int64_t drafted, accepted;
    double drafting_share;  // of the decoding's time; unlike the speedup, it does not drift with the machine
};

// Answers without drafts and with each timing's, in turns, each time by a scheduler that has learnt nothing.
// The medians count. None may need more rows than the plan's drafts.
Status bench_drafts(Engine& engine, Request& request, std::span<DraftTiming> timings);

// The rate of all the streams together, with distinct prompts and no drafts.
Status bench_batch(Engine& engine, int64_t streams, int64_t decode_tokens, double* tok_s);

}  // namespace spillway
