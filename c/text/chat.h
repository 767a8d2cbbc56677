// Conversations to prompts, and generated tokens back to reasoning and content.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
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
    ResponseFormat response_format = ResponseFormat::text;
    std::string response_schema = {};  // JSON, with json_schema
    bool generation_prompt = true;     // end by opening the assistant's turn
};

// Reads one request in the shape of OpenAI's chat completions.
Status chat_request_parse(std::string_view json_line, ChatRequest* request);

enum class ChatStyle { kimi_k3, chatml, qwen3, qwen3_thinking, llama3, granite };

struct ChatFormat {
    ChatStyle style = ChatStyle::chatml;
    bool can_think = false;
    std::string default_system = {};  // used unless the conversation opens with a system message
    std::string system_header = {};   // Llama 3.1 and 3.2 put their dates before any system text
    std::vector<int32_t> stop_ids = {};
};

// `model_type` is config.json's. Kimi K3 is known by it, other models by the template that they ship.
// Today's date, where a format gives it, is fixed here, so that a chat's prefix survives midnight.
Status chat_format_load(const std::string& folder, std::string_view model_type, const Tokenizer& tokenizer,
                        ChatFormat* format);
bool is_stop(const ChatFormat& format, int32_t id);

struct Prompt {
    std::string text;  // for people: encoding it would not give the ids
    std::vector<int32_t> ids;
};

// Replaces *prompt. Control tokens come from the format alone, never from the request's text.
Status chat_render(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request,
                   Prompt* prompt);

// Whole UTF-8 characters, free of markers and tag names.
struct ReplyPiece {
    std::string reasoning, content;
};

enum class ReplyChannel { content, reasoning, tool_calls };
enum class TagState { outside, opening, closing };

struct ReplyParser {
    const Tokenizer* tokenizer = nullptr;  // borrowed
    ReplyChannel channel = ReplyChannel::content;
    std::string unfinished = {};  // the first bytes of a character

    // K3 spells a tag's name in ordinary tokens between two markers.
    TagState tag_state = TagState::outside;
    std::string tag = {};

    // The newlines around <think> and </think> belong to the format, not to the text.
    bool skips_newlines = false;
    bool holds_newlines = false;
    size_t held_newlines = 0;
};

// `thinking` is that of the request that was rendered.
ReplyParser reply_begin(const ChatFormat& format, const Tokenizer& tokenizer, bool thinking);
// Takes any id, stop tokens included.
ReplyPiece reply_feed(ReplyParser& parser, int32_t id);
// Gives what was held back. An unfinished character becomes U+FFFD.
ReplyPiece reply_finish(ReplyParser& parser);

}  // namespace spillway
