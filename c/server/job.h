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
    bool is_last = false;                      // all of the job is the client's again
};

// The jobs of one request share it.
struct DeltaQueue {
    bool is_streamed = false;

    std::mutex mutex;  // guards the rest
    std::condition_variable changed;
    std::vector<Delta> deltas;
    bool has_last = false;  // one of them is
};

struct Job {
    Request request;
    DeltaQueue* queue = nullptr;
    int64_t choice = 0;
    const Tokenizer* tokenizer = nullptr;

    std::optional<ReplyParser> parser;  // without one, all the text is content
    std::string unfinished;             // the first bytes of a character, without a parser
    bool skips_special_tokens = false;  // likewise
    StopFilter stops;
    int64_t calls_left = INT64_MAX;  // the answer ends with the last
    Matcher matcher;                 // if it has a state
    std::string grammar_source;
    std::optional<ReasoningBudget> budget;
    std::function<void()> on_finish;  // the worker's, as is the next
    int64_t* generated_tokens = nullptr;

    std::atomic<bool> has_begun = false;  // its prompt has been read
    std::vector<int32_t> answer;
    int64_t reasoning_tokens = 0;
    std::vector<TokenLogprobs> logprobs;  // of tokens whose text is still held back
    bool grammar_failed = false;
};

// Words a failure of its grammar as the request's own.
Status job_blame_grammar(Job& job, const Status& status);
// Sets the callbacks of the request.
void job_connect(Job& job);
// Has the answer begin with `text` and, if log-probabilities are wanted, with those of the prompt.
void job_echo(Job& job, const std::string& text);
// On the engine's thread, after the request has finished.
void job_finish(Job& job);

// Waits up to `seconds` for the end of a job or, in a stream, for any news.
std::vector<Delta> take_queued(DeltaQueue& queue, double seconds);

}  // namespace spillway
