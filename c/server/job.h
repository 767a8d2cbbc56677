// One answer being generated, on its way from the engine's thread to that of its client.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "engine/api.h"
#include "text/grammar.h"
#include "text/reasoning_budget.h"
#include "text/reply.h"
#include "text/stops.h"

namespace spillway {

struct TokenLogprobs {
    Logprob chosen;
    std::vector<Logprob> alternatives = {};
    bool is_scored = true;  // the first token of a prompt is not
};

struct Delta {
    int64_t choice = 0;
    ReplyParts parts = {};
    std::vector<TokenLogprobs> logprobs = {};  // of the content's tokens, if they were asked for
    bool is_last = false;                      // after it, the engine's thread no longer touches the job
};

// The jobs of one request share it.
struct DeltaQueue {
    bool is_streamed = false;

    std::mutex mutex;  // guards the rest
    std::condition_variable changed;
    std::vector<Delta> deltas;
    bool has_last = false;  // one of `deltas` is a job's last
};

struct Job {
    Request request;
    DeltaQueue* queue = nullptr;
    int64_t choice = 0;
    const Tokenizer* tokenizer = nullptr;

    std::optional<ReplyParser> parser;  // without one, all the text is content
    std::string unfinished;             // the first bytes of a character, without a parser
    bool skips_special_tokens = false;  // applies only without a parser
    StopFilter stops;
    int64_t calls_left = INT64_MAX;  // the answer ends when this reaches 0
    Matcher matcher;                 // enforces a grammar, if matcher.state is set
    std::string grammar_source;      // the request's field that asked for the grammar
    std::optional<ReasoningBudget> budget;
    std::function<void()> on_finish;      // set by the worker
    int64_t* generated_tokens = nullptr;  // the worker's counter

    std::atomic<bool> has_begun = false;  // prefill is over
    std::vector<int32_t> answer;
    int64_t reasoning_tokens = 0;
    std::vector<TokenLogprobs> logprobs;  // of tokens whose text is still held back
    bool grammar_failed = false;
};

// Marks a grammar's failure as the client's fault, and names grammar_source in its message.
Status job_blame_grammar(Job& job, const Status& status);
// Sets the callbacks of the request.
void job_connect(Job& job);
// Starts the answer with `text` and, if log-probabilities are wanted, with those of the prompt's tokens.
void job_echo(Job& job, const std::string& text);
// On the engine's thread, after the request has finished.
void job_finish(Job& job);

// Waits up to `seconds` for the end of a job or, in a stream, for any delta.
std::vector<Delta> take_queued(DeltaQueue& queue, double seconds);

}  // namespace spillway
