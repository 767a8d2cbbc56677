// What the renderers of the chat formats share.
#pragma once

#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "text/chat.h"
#include "text/tool_json.h"

namespace spillway {

enum class Prefill { none, reasoning, content };  // the part of the last message that is left open

// A request with its thinking, effort and prefill resolved for the format. It has at least one message, and
// every role is valid.
struct Rendering {
    const ChatFormat& format;
    const ChatRequest& request;
    std::span<const Message> messages;
    bool thinking = true;
    std::string effort = {};  // one of the format's; empty for its default
    Prefill prefill = Prefill::none;
    bool opens_turn = true;  // a new one, for the assistant
};

// Formats that cannot state a tool_choice hide the tools for "none", and leave "required" to a grammar.
inline bool offers_tools(const ChatRequest& request) {
    return !request.tools.empty() && request.tool_choice != ToolChoice::none;
}

// Builds a prompt from markers and text. Adjacent text is encoded as one run, as if the whole prompt had
// been tokenised at once. The first failure is kept, so a renderer writes everything and checks once.
struct PromptWriter {
    const Tokenizer& tokenizer;
    int64_t max_tokens = INT64_MAX;  // text after these is not encoded
    Prompt prompt = {};
    size_t encoded_bytes = 0;  // of prompt.text
    bool has_user_turn = false;
    Status status = {};
};

inline void put_text(PromptWriter& w, std::string_view text) { w.prompt.text += text; }

inline void end_run(PromptWriter& w) {
    const std::string_view run = std::string_view(w.prompt.text).substr(w.encoded_bytes);
    if (w.status.ok() && !run.empty())
        w.status =
            encode(w.tokenizer, run, &w.prompt.ids, {.replace_unknown = true, .max_ids = w.max_tokens});
    w.encoded_bytes = w.prompt.text.size();
}

inline void put_marker(PromptWriter& w, const char* token_text) {
    end_run(w);
    const int32_t id = find_control(w.tokenizer, token_text);
    if (id == kNoToken && w.status.ok())
        w.status = fail("the tokenizer has no %s token, which its chat format needs", token_text);
    w.prompt.ids.push_back(id);
    w.prompt.text += token_text;
    w.encoded_bytes = w.prompt.text.size();
}

// Both are called where a marker follows, so that ending the run changes no token.
inline void begin_user_turn(PromptWriter& w) {
    end_run(w);
    if (!w.has_user_turn) w.prompt.system_end = std::ssize(w.prompt.ids);
    w.has_user_turn = true;
}

inline void end_turns(PromptWriter& w) {
    end_run(w);
    w.prompt.turns_end = std::ssize(w.prompt.ids);
}

// Writes a format's own wording, with each of `markers` in it as its token. Never for a request's text.
void put_markup(PromptWriter& w, std::span<const char* const> markers, std::string_view markup);

std::string joined_content(const Message& message);
// -1 if there is none.
int64_t last_with_role(std::span<const Message> messages, std::string_view role);

// The messages from *next on, for as long as they have one of `roles`. Moves *next past them.
using Run = std::vector<const Message*>;
Run take_run(std::span<const Message> messages, int64_t* next, std::initializer_list<std::string_view> roles);

// Call ids do not appear in a prompt, so tool results are put in the order of their calls.
using CallPositions = std::unordered_map<std::string_view, size_t>;  // by id
CallPositions call_positions(std::span<const ToolCall> calls);
// False, with the results untouched, if one of them answers no call.
bool sort_results(Run& results, const CallPositions& positions);

Status render_kimi_k3(PromptWriter& w, const Rendering& r);
Status render_deepseek(PromptWriter& w, const Rendering& r);
Status render_template(PromptWriter& w, const Rendering& r);

struct MarkedText {
    std::string text;
    std::vector<jinja::Mark> marks;  // one for each byte
};

// Runs the template without tokenising its output.
Status run_template(const Rendering& r, MarkedText* output);

}  // namespace spillway
