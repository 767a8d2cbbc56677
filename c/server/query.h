// A request in a form common to all APIs, and the helpers that they share to read one.
#pragma once

#include <map>

#include "engine/api.h"
#include "text/chat.h"

namespace spillway {

constexpr int64_t kMaxChoices = 128;  // of one request: its prompts times `n`

// Text or ids to continue, in the caller's own format.
struct RawPrompt {
    std::string text = {};
    std::vector<int32_t> ids = {};
};

// A tool of the Responses API that the model is shown as a plain function.
struct WrappedTool {
    std::string name, space = {};
    bool is_custom = false;  // it takes a text, which is the function's one argument
};

// It holds the server's defaults until a request is read into it.
struct Query {
    ChatRequest chat;
    bool must_think = false;                                       // the model cannot switch reasoning off
    std::vector<RawPrompt> raw_prompts = {};                       // instead of the chat
    bool reads_special_tokens = true, adds_special_tokens = true;  // in raw prompts
    bool skips_special_tokens = false, echo = false;               // in the answers to raw prompts

    Sampling sampling = {};
    int64_t choices = 1;  // for each prompt
    int64_t max_tokens = INT64_MAX, max_calls = INT64_MAX;
    int64_t default_max_tokens = INT64_MAX;        // the model's, for a request that gives no limit
    std::optional<int64_t> reasoning_budget = {};  // tokens
    bool hides_reasoning = false;
    std::vector<std::string> stops = {};
    std::vector<int32_t> stop_ids = {};  // in addition to the model's
    bool ignore_eos = false;
    bool stream = false, stream_usage = false;
    bool logprobs = false;
    int64_t alternatives = 0;

    bool lists_token_texts = false, lists_pieces = false;  // for /tokenize

    // For the Responses API.
    bool summarises_reasoning = false;
    std::map<std::string, WrappedTool> wrapped_tools = {};  // by the function's name
    std::string settings = {};                              // a JSON object, which each response repeats

    std::vector<std::string> ignored = {};  // the names of fields and tools that have no effect, for the log
};

// Parses a request's body. Bytes that are not UTF-8 and escapes of half a character become U+FFFD.
Status parse_body(std::string_view body, Json* json);

using Keys = std::initializer_list<std::string_view>;

// Null if the field is absent.
const Json& field(const Fields& f, const char* key);

void note_ignored(Query* query, const std::string& name);
// Adds each field that is not among `known` to query->ignored.
void note_unknown(const Fields& f, Keys known, Query* query);

// Reads what every API takes, and the stop strings at `stop_key`. Refuses the options of other servers that
// would change the reply. Any other field that is not among `own` is noted as ignored.
void read_common(const Fields& f, const char* stop_key, Keys own, Query* query);

// Reads the fields with which any vendor switches reasoning on or off, or sets its effort or its budget.
void read_reasoning(const Fields& f, Query* query);
void read_effort(const Fields& f, const char* key, Query* query);

// A JSON Schema for the answer.
void read_schema(const Fields& f, const char* key, ChatRequest& chat);

// Adds a tool in OpenAI's shape, which the models were trained on.
void add_function(const Fields& tool, const std::string& name, const Json& schema, Json& tools);

// Text blocks become one text, with a blank line between them.
void append_text(Message& message, std::string more);

// Claude Code opens its system prompt with a line that changes in every request, and is not meant for the
// model.
void drop_billing_line(ChatRequest& chat);

// Reasoning as an opaque string that a client hands back. It is encoded, not encrypted.
std::string pack_reasoning(std::string_view reasoning);
// Empty if another server made the string.
std::string unpack_reasoning(std::string_view packed);

}  // namespace spillway
