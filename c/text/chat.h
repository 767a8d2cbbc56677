// Conversations to prompts, and generated tokens back to reasoning, content and tool calls.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tokenizer.h"

namespace spillway {

struct ToolCall {
    std::string id = {};
    std::string name = {};
    std::string arguments = {};  // the source text, usually of a JSON object
};

struct Message {
    std::string role = {};                  // system, user, assistant or tool
    std::vector<std::string> content = {};  // text parts
    std::string reasoning = {};
    std::string name = {};
    std::vector<ToolCall> tool_calls = {};
    std::string tool_call_id = {};  // the call that a tool message answers
};

enum class ToolChoice { automatic, required, none };
enum class ResponseFormat { text, json_object, json_schema };

struct ChatRequest {
    std::vector<Message> messages = {};
    bool thinking = true;               // ignored by formats that cannot think
    std::string reasoning_effort = {};  // empty for the format's default
    std::string tools = {};             // a JSON array; empty for none
    ToolChoice tool_choice = ToolChoice::automatic;
    std::string required_tool = {};  // with ToolChoice::required; empty for any
    ResponseFormat response_format = ResponseFormat::text;
    std::string response_schema = {};         // JSON, with json_schema
    bool generation_prompt = true;            // end by opening the assistant's turn
    std::optional<bool> clear_thinking = {};  // GLM: drop the reasoning before the user's last turn
};

// Reads one request in the shape of OpenAI's chat completions.
Status chat_request_parse(std::string_view json_line, ChatRequest* request);
ChatRequest chat_request_read(const Fields& f);

// A family's versions are in the order of their release.
enum class ChatStyle {
    kimi_k3,
    chatml,
    qwen3,
    qwen3_thinking,
    llama3,
    granite,
    glm5,
    glm51,
    glm52,
    glm53,
    deepseek_v32,
    deepseek_v4,
    deepseek_v4_0731,
};

inline bool is_glm(ChatStyle style) { return style >= ChatStyle::glm5 && style <= ChatStyle::glm53; }
inline bool is_deepseek(ChatStyle style) {
    return style >= ChatStyle::deepseek_v32 && style <= ChatStyle::deepseek_v4_0731;
}
inline bool is_chatml(ChatStyle style) {
    return style >= ChatStyle::chatml && style <= ChatStyle::qwen3_thinking;
}

inline bool must_think(ChatStyle style) {
    return style == ChatStyle::glm53 || style == ChatStyle::qwen3_thinking;
}

struct ChatFormat {
    ChatStyle style = ChatStyle::chatml;
    bool can_think = false;
    std::string default_system = {};  // used unless the conversation opens with a system message
    std::string system_header = {};   // Llama 3.1 and 3.2 put their dates before any system text
    std::vector<int32_t> stop_ids = {};
};

// `model_type` is config.json's. Kimi K3 and DeepSeek are known by it, other models by their template.
// Today's date, where a format gives it, is fixed here, so that a chat's prefix survives midnight.
Status chat_format_load(const std::string& folder, std::string_view model_type, const Tokenizer& tokenizer,
                        ChatFormat* format);
bool is_stop(const ChatFormat& format, int32_t id);

struct Prompt {
    std::string text;  // for people: encoding it would not give the ids
    std::vector<int32_t> ids;
    // Lengths of `ids` that later prompts are likely to share; 0 if there is no such place.
    int64_t system_end = 0;  // what the first user turn follows
    int64_t turns_end = 0;   // the messages, where history may spell what follows in another way
};

// Replaces *prompt. Control tokens come from the format alone, never from the request's text.
Status chat_render(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request,
                   Prompt* prompt);

// Whole UTF-8 characters, free of markers and tag names, in the order of the members.
struct ReplyPiece {
    std::string reasoning, content;
    std::vector<ToolCall> calls = {};  // each whole, with a JSON object as its arguments, and without an id
};

enum class ReplyChannel { content, reasoning, tool_calls };
enum class TagState { outside, opening, closing };

struct ReplyParser {
    const Tokenizer* tokenizer = nullptr;  // borrowed
    ChatStyle style = ChatStyle::chatml;
    std::string tools = {};
    ReplyChannel channel = ReplyChannel::content;
    std::string unfinished = {};  // the first bytes of a character
    std::string markup = {};      // of the call in progress, as text/calls.h reads it

    // K3 spells a tag's name in ordinary tokens between two markers.
    TagState tag_state = TagState::outside;
    std::string tag = {};

    bool think_is_open = false;  // if not, a think marker in a tool call is part of an argument

    // In Qwen3, the newlines around <think> and </think> belong to the format, not to the text.
    bool pads_think = false;
    bool skips_newlines = false;
    bool holds_newlines = false;
    // Ordinary text that belongs to the format if a call's marker follows, which only the next token tells.
    std::string_view call_start = {};
    std::string held = {};

    // Without a token for <tool_call>, as in SmolLM2, the model spells the tag out.
    bool spells_calls = false;
    std::string spelled = {};  // may yet become one
};

// `thinking` and `tools` are those of the request that was rendered.
ReplyParser reply_begin(const ChatFormat& format, const Tokenizer& tokenizer, bool thinking,
                        const std::string& tools = {});
// Takes any id, stop tokens included.
ReplyPiece reply_feed(ReplyParser& parser, int32_t id);
// Gives what was held back, unless it is an unfinished tool call. An unfinished character becomes U+FFFD.
ReplyPiece reply_finish(ReplyParser& parser);

}  // namespace spillway
