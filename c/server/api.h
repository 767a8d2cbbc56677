// The vendors' APIs: each reads a request into a Query, and writes the reply whole or as server-sent events.
#pragma once

#include "server/job.h"

namespace spillway {

// It holds the server's defaults until a request is read into it.
struct Query {
    ChatRequest chat;
    ChatStyle style = {};  // the model's
    bool is_raw = false;   // no chat, but text or ids to continue
    std::string raw_text = {};
    std::vector<int32_t> raw_ids = {};

    Sampling sampling = {};
    int64_t max_tokens = INT64_MAX, max_calls = INT64_MAX;
    std::optional<int64_t> reasoning_budget = {};  // tokens
    bool hides_reasoning = false;
    std::vector<std::string> stops = {};
    bool ignore_eos = false;
    bool stream = false, stream_usage = false;
    bool logprobs = false;
    int64_t alternatives = 0;
};

struct Refusal {
    int status = 400;
    std::string message = {};
    const char* code = nullptr;  // OpenAI's, where clients act on it
};

enum class Block { none, reasoning, content, call };

struct Reply {
    const Tokenizer* tokenizer = nullptr;
    std::string model = {}, id = {};
    int64_t created = 0;
    bool logprobs = false, stream_usage = false;

    Statistics statistics = {};  // only the prompt's length until the end
    std::optional<std::string> stop_string = {};

    // What has been written so far.
    int64_t calls = 0, blocks = 0, text_offset = 0;
    Block block = Block::none;
};

// Each function but `read` gives the bytes to send.
struct Api {
    void (*read)(const Fields& request, Query* query);
    std::string (*refusal)(const Refusal&);
    std::string (*whole)(Reply&, std::span<const Delta>);

    std::string (*begin)(Reply&);
    std::string (*delta)(Reply&, const Delta&);
    std::string (*ping)(Reply&);  // an event that says nothing: some clients time out in spite of comments
    std::string (*end)(Reply&);
    const char* error_event;  // what precedes a refusal within a stream
};

extern const Api kOpenAiChat, kOpenAiCompletions, kAnthropicMessages;

// ---- What they share

using Keys = std::initializer_list<std::string_view>;

// Refuses, by its name, any field that is not among these.
void refuse_others(const Fields& f, Keys known, std::span<const std::string_view> more = {});

// Reads temperature and its kin, the extensions top_k, min_p and ignore_eos, `stream`, and the stop strings
// at `stop_key`. Then refuses any field that is neither common nor among `others`, which include that key.
void read_common(const Fields& f, const char* stop_key, Keys others, Query* query);

// The object `thinking`, which both APIs take.
void read_thinking(const Fields& thinking, Query* query);

// Claude Code opens its system prompt with a line that changes in every request, and is not meant for the
// model.
void drop_billing_line(ChatRequest& chat);

std::string call_id(const char* prefix, const Reply& reply);  // of the reply's next call

}  // namespace spillway
