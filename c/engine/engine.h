// A model on a machine, running steps within a plan.
#pragma once

#include "engine/batches.h"
#include "runtime/runtime.h"

namespace spillway {

struct PassCounts {
    int64_t all = 0;
    int64_t prefill = 0;         // passes that had prompt rows
    int64_t indexer_slices = 0;  // the most that one indexer call took
};

struct Engine {
    const Model* model = nullptr;  // borrowed, as is the machine
    Machine* machine = nullptr;
    Plan plan;
    Monitor monitor;
    PagePool pages;
    Runtime runtime;
    Mapping logits, draft_masses;
    PassCounts counts;
    Status loss;  // why a GPU that held layers is lost, until the engine has recovered
    int lost_gpu = -1;

    std::vector<Span> spans, upcoming;  // of the step in progress, and the expected ones of the next
    std::vector<PassRequest> requests;
    BatchLists lists;  // of the pass in progress
    PassBatches batches;
    bool has_collected = false;  // the last logits are those of several passes, on the host
    int64_t depth = 0;           // the drafts made since engine_begin_drafts
};

// Refuses a plan that does not fit. If one of the plan's GPUs fails or runs out of memory, it is removed from
// the machine, and the engine plans again without it.
Status engine_open(Machine& machine, const Model& model, const Plan& plan, const Monitor& monitor,
                   Engine* engine);

// After a failure: whether the cause is that a GPU has been lost, and with it the state of every sequence.
bool engine_has_lost_gpu(Engine& engine);

// Removes the lost GPU from the machine and plans again, for the same context. Every sequence must be empty,
// and stays open. If this fails, no step can run, but it may be called again.
Status engine_recover(Engine& engine);

// If the plan maps the weights, reads those that it leaves in RAM into the page cache, provided that much is
// free. If the state will never need that RAM, it then pins the experts for the GPUs. With other ranks, it
// reads this rank's share.
Status engine_preload(Engine& engine);

// Fills the experts' caches by their heat: those in VRAM at once, and that in RAM whenever the drives are
// idle. It starts from what engine_save_heat has left at `heat_path`, if anything.
Status engine_warm(Engine& engine, const std::string& heat_path = "");
Status engine_save_heat(const Engine& engine, const std::string& heat_path);

inline int64_t engine_context(const Engine& e) { return e.pages.context; }
inline const ExpertCounts& engine_expert_counts(const Engine& e) { return e.runtime.experts.counts; }
// Whether the weights stream from a filesystem that refuses direct reads.
inline bool engine_reads_buffered(const Engine& e) {
    return e.plan.streaming.is_used && !reads_directly(e.runtime.streamer.reader);
}

struct DeviceUse {
    const Device* device;
    int64_t layers;  // whose attention runs there
    int64_t pairs;   // (token, expert) pairs that it has computed
};

// Those that the plan uses, the CPU last.
std::vector<DeviceUse> engine_devices(const Engine& engine);

// Fails unless the tokens are in the vocabulary and fit the context. Steps take that for granted.
Status check_prompt(const Network& network, int64_t context, std::span<const int32_t> tokens);
inline Status check_prompt(const Engine& engine, std::span<const int32_t> tokens) {
    return check_prompt(engine.model->network, engine.pages.context, tokens);
}

enum class Outputs { none, last, all };

struct Feed {
    Sequence* sequence;
    std::span<const int32_t> tokens;
    Outputs outputs = Outputs::last;
    bool speculative = false;
    // The logits may stay on engine_sampler's device, whose sampler checks that they are finite.
    bool only_sampled = false;
    // The whole prompt, so that the next step's n-gram rows can be prefetched.
    std::span<const int32_t> prompt = {};
    // Without outputs: how many more tokens will be fed before any logits are wanted. A model may then leave
    // its upper layers' state incomplete until those have been, so the sequence must not be kept or forked.
    int64_t tokens_ahead = 0;
};

// The place of a step in a longer prefill, for reporting progress layer by layer.
struct PrefillProgress {
    int64_t done_tokens = 0, total_tokens = 0;
    // Called as each layer begins. A long step is cancelled if it returns false.
    bool (*goes_on)(void* context) = nullptr;
    void* context = nullptr;
};

// Appends each feed to its sequence, in as many forward passes as the prefill workspace asks for. `logits`
// has the wanted rows in order, until the next step. After a failure or a cancellation, each sequence is as
// it was if its state can go back, and else empty.
Status engine_step(Engine& engine, std::span<const Feed> feeds, Tensor* logits, PrefillProgress prefill = {});

inline const Device& engine_cpu(const Engine& e) { return e.machine->devices.back(); }

// The device that has the last logits, of a step or of drafts, and samples them.
inline const Device& engine_sampler(const Engine& e) {
    const Device& last = last_device(e.runtime);
    return last.table->sample && !e.has_collected ? last : engine_cpu(e);
}

Status damaged_logits(const Engine& engine);

// ---- The draft head: begin, next for each draft, and end. The sequences are then as they were.

struct Anchor {
    Sequence* sequence;
    int32_t token;  // the one that follows it
};

// Whether the sequence has room for the head's rows, and the free pages that they take meanwhile.
bool can_draft(const Engine& engine, const Sequence& sequence);
int64_t drafting_pages(const Engine& engine, const Sequence& sequence);

Status engine_begin_drafts(Engine& engine, std::span<const Anchor> anchors);
// `tokens` are the anchors, and then the last drafts. The result lasts until the next call, and its logits
// stay with engine_sampler.
Status engine_next_drafts(Engine& engine, std::span<const int32_t> tokens, Drafted* drafted);
void engine_end_drafts(std::span<const Anchor> anchors);

}  // namespace spillway
