// The vendors' APIs: each reads a request into a Query, and writes the reply whole or as server-sent events.
#pragma once

#include "server/job.h"
#include "server/query.h"

namespace spillway {

struct Refusal {
    int status = 400;
    std::string message = {};
    const char* code = nullptr;  // OpenAI's error code, given where clients act on it
};

// One of a request's answers.
struct ChoiceState {
    Statistics statistics = {};  // holds only prompt_tokens until the answer ends
    bool has_ended = false;
    int64_t reasoning_tokens = 0;
    std::optional<std::string> stop_string = {};

    // What has been written so far.
    int64_t calls = 0, text_offset = 0;
    bool has_abandoned_call = false;  // a stream began a call that turned out invalid
};

// A stretch of reasoning or content, or one call.
struct ReplyBlock {
    PartKind kind;  // reasoning, content or call_begin
    std::string name = {}, call_id = {};
    std::string text = {};  // of a call, its arguments
    std::vector<TokenLogprobs> logprobs = {};
    bool is_open = true, is_abandoned = false;
};

struct Reply {
    const Query* query = nullptr;  // borrowed, as is the tokenizer
    const Tokenizer* tokenizer = nullptr;
    std::string model = {}, id = {};
    int64_t created = 0;
    bool starts_in_reasoning = false;
    std::vector<ChoiceState> choices = {};  // prompt by prompt

    // For the messages and responses APIs, whose one answer is a list of blocks.
    std::vector<ReplyBlock> blocks = {};
    int64_t events = 0;
};

// Each function but `read` gives the bytes to send.
struct Api {
    void (*read)(const Fields& request, Query* query);
    std::string (*refusal)(const Refusal&);
    std::string (*whole)(Reply&, std::span<const Delta>);  // one gathered delta for each choice

    std::string (*begin)(Reply&);
    std::string (*delta)(Reply&, const Delta&);
    // Events that add nothing, but that clients count as progress. `silent_seconds` have passed without news.
    std::string (*heartbeat)(Reply&, double silent_seconds);
    std::string (*end)(Reply&);
    std::string (*failure)(Reply&, const Refusal&);  // sent instead of `end`
};

extern const Api kOpenAiChat, kOpenAiCompletions, kOpenAiResponses, kAnthropicMessages;

// ---- Shared by the APIs

// Appends a delta to `all`, for a reply that is not streamed. An abandoned call is removed again.
void gather(Delta& all, Delta delta);

// True if a token limit ended the answer, or if it has an abandoned call, which its client must not run.
bool is_cut_short(const ChoiceState& choice);

struct Usage {
    int64_t prompt = 0, cached = 0, generated = 0, reasoning = 0;  // tokens
};

Usage total_usage(const Reply& reply);

std::string call_id(const char* prefix, const Reply& reply, int64_t choice);  // of its next call
std::string openai_refusal(const Refusal& refusal);
// In the format that chat completions and responses share.
Json logprobs_json(const Reply& reply, std::span<const TokenLogprobs> tokens);
double finite_logprob(float logprob);
int64_t count_characters(std::string_view utf8);

// A server-sent event whose JSON data repeats the event's name as "type".
std::string typed_event(const std::string& type, const Json& fields);

// How an API writes the events of the reply's last block. With null functions, blocks are only collected.
struct BlockEvents {
    const char* call_prefix;
    std::string (*open)(Reply&) = nullptr;
    std::string (*add)(Reply&, const std::string& text, std::span<const TokenLogprobs>) = nullptr;
    std::string (*close)(Reply&) = nullptr;
};

std::string write_blocks(Reply& reply, const Delta& delta, const BlockEvents& events);
std::string open_block(Reply& reply, ReplyBlock block, const BlockEvents& events);
std::string close_block(Reply& reply, const BlockEvents& events);

}  // namespace spillway
