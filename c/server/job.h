// One answer being generated, on its way from the engine's thread to that of its client.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "engine/scheduler.h"
#include "text/reply.h"
#include "text/grammar.h"
#include "text/reasoning_budget.h"
#include "text/stops.h"

namespace spillway {

struct TokenLogprobs {
    Logprob chosen;
    std::vector<Logprob> alternatives;
};

struct Delta {
    ReplyPiece piece;
    std::optional<TokenLogprobs> logprobs = {};  // of a token of the content, if they were asked for
};

struct Job {
    Request request;
    std::optional<ReplyParser> parser;  // without one, all the text is content
    const Tokenizer* tokenizer = nullptr;
    std::string unfinished;  // the first bytes of a character, without a parser
    StopFilter stops;
    int64_t calls_left = 0;  // the answer ends with the last; with none to begin with, calls are dropped
    Matcher matcher;         // if it has a state
    std::string grammar_source;
    std::optional<ReasoningBudget> budget;
    bool hides_reasoning = false;
    bool is_streamed = false;
    bool grammar_failed = false;
    std::function<void()> on_finish;  // the worker's

    std::mutex mutex;  // guards the rest
    std::condition_variable changed;
    std::vector<Delta> deltas;
    bool is_finished = false;  // all of the job is the client's again
};

// Words a failure of its grammar as the request's own.
Status job_blame_grammar(Job& job, const Status& status);
// Sets the callbacks of the request.
void job_connect(Job& job);
// On the engine's thread, after the request has finished.
void job_finish(Job& job);

// Waits up to `seconds` for the end or, if the job is streamed, for news. Appends that, and says if it has
// ended.
bool job_take(Job& job, double seconds, std::vector<Delta>* deltas);

}  // namespace spillway
