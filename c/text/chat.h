// Conversations to prompts.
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

}  // namespace spillway
