// Continuous batching: the prompts, decodes and drafts of several requests share each step.
// It belongs to one thread, which submits between steps and gets every callback.
#pragma once

#include "engine/engine.h"
#include "engine/sampler.h"

namespace spillway {

enum class Finish { stop, length, context };

struct Statistics {
    int64_t prompt_tokens = 0, cached_tokens = 0, generated_tokens = 0;
    int64_t drafted = 0, accepted = 0;
    double prefill_seconds = 0, decode_seconds = 0;  // the first token counts with the prompt
    double draft_seconds = 0;                        // the part of the decoding that made drafts
    Finish finish = Finish::length;
};

double prefill_rate(const Statistics& statistics);  // tokens a second
double decode_rate(const Statistics& statistics);
std::string summarise(const Statistics& statistics);  // a line for people

struct Token {
    int32_t id;
    float logprob;                          // if the request asks for it
    std::span<const Logprob> alternatives;  // the likeliest first
};

// Its owner keeps it in place from scheduler_submit until on_finish is called, which is the
// last that the scheduler does with it. Every callback may be null.
struct Request {
    std::vector<int32_t> prompt;  // never cut
    Sampling sampling;
    int64_t max_tokens = INT64_MAX;  // a ceiling; the context may end the answer sooner
    int64_t vocab = INT64_MAX;       // ids from here on have no token, and are never chosen
    std::vector<int32_t> stop_ids;
    bool logprobs = false;
    int64_t alternatives = 0;  // for each token that has a log-probability; at most kMaxAlternatives
    // Ascending lengths of the prompt at which the store is offered the state.
    std::vector<int64_t> snapshots;

    // For benchmarks on random weights: a head's i-th draft is kept this often, whatever the logits say.
    std::span<const double> replayed_acceptance = {};

    void* context = nullptr;
    // Gets every generated token, the stop token too. Setting `stop` ends the answer as a stop token does.
    Status (*on_token)(void* context, const Token& token, bool* stop) = nullptr;
    // Gets each token of the prompt but the first, with its log-probability and alternatives, before any
    // generated one. The whole prompt is then computed, even if max_tokens is 0.
    Status (*on_prompt_token)(void* context, const Token& token) = nullptr;
    // Says which ids may follow those that on_token has had and then `drafts`, and forgets the drafts. Id i
    // is bit i % 32 of allowed[i / 32], and all are set at first. Each draft was allowed, and none is a stop
    // token.
    Status (*fill_mask)(void* context, std::span<const int32_t> drafts,
                        std::span<uint32_t> allowed) = nullptr;
    void (*on_finish)(void* context) = nullptr;

    // May be set from any thread. It takes effect after the step, or at the next layer if no other request
    // needs the step.
    std::atomic<bool> cancel = false;

    Statistics statistics;  // kept up to date for the callbacks
    Status status;          // once it has finished; a failure of a callback ends this request alone
};

// State that matches a prompt only in part is reused in whole blocks. If it were reused to the token,
// cached_tokens would let a client guess another's prompt one token at a time.
constexpr int64_t kMatchBlockTokens = 16;

// How many tokens of a prompt need no computing, given state of `length` tokens whose first `shared` match.
// Without the logits that follow the state, the prompt's last token must run.
inline int64_t matched_tokens(int64_t shared, int64_t length, bool has_logits, int64_t prompt_tokens) {
    if (shared == length && (has_logits || length < prompt_tokens)) return length;
    return std::min(shared, prompt_tokens - 1) / kMatchBlockTokens * kMatchBlockTokens;
}

// Keeps the state of prefixes beyond the life of a slot. Every member may be null.
struct PrefixStore {
    void* context = nullptr;
    // `sequence` has a prefix of the prompt, perhaps empty, and the store replaces it if it knows a longer
    // one. The whole prompt counts only with the logits that follow it, which go into `logits`.
    // False if it needs more than `seconds`. The sequence is then the store's, until a later call gives true
    // or stop_restoring is called.
    bool (*restore)(void* context, const Request&, Sequence& sequence, std::vector<float>* logits,
                    double seconds) = nullptr;
    void (*stop_restoring)(void* context, Sequence& sequence) = nullptr;
    // Called at each of the request's snapshots that is computed, with the logits that follow it. Also called
    // without logits when the request ends or is cancelled; the sequence may then end in speculative rows.
    void (*offer)(void* context, const Request&, const Sequence& sequence,
                  std::span<const float> logits) = nullptr;
    // A step needs pages that the store's forks hold: drops one of those forks. False if it has none.
    bool (*release)(void* context) = nullptr;
    // The state that the request had resumed from, of so many tokens, has proved to be bad.
    void (*forget)(void* context, const Request&, int64_t cached_tokens) = nullptr;
};

// Whether the scheduler takes one of the plan's snapshots, to keep a prompt's finished steps if the next is
// cancelled halfway.
inline bool keeps_undo_fork(const StateLayout& layout, const PlanSettings& settings) {
    return settings.snapshots >= 2 && !rewinds_anywhere(layout);
}

struct SchedulerState;

struct Scheduler {
    std::unique_ptr<SchedulerState, void (*)(SchedulerState*)> state = {nullptr, nullptr};
};

// The scheduler has a slot for each of the plan's sequences. Each has room for a whole context, so a request
// that is admitted is never preempted. The engine and the store must outlive the scheduler.
Status scheduler_open(Engine& engine, const PrefixStore& store, Scheduler* scheduler);

// Queues a request, first come first served, or refuses it without any callback.
Status scheduler_submit(Scheduler& scheduler, Request& request);

// Ends the cancelled requests, admits what fits and takes one step. False if there was nothing to do. The
// engine's monitor cancels every request. If a GPU is lost with their state, the requests go on without it.
bool scheduler_step(Scheduler& scheduler);

struct Load {
    int64_t running = 0, waiting = 0;
};

Load scheduler_load(const Scheduler& scheduler);

// Submits a request and takes steps until none is left. Returns its status.
Status generate(Scheduler& scheduler, Request& request);

}  // namespace spillway
