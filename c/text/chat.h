// Conversations to prompts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/chat_template.h"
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
    // A JSON array of the tools that this message declares. They are also in ChatRequest::tools.
    std::string tools = {};
};

enum class ToolChoice { automatic, required, none };
enum class ResponseFormat { text, json_object, json_schema };

struct ChatRequest {
    std::vector<Message> messages = {};
    bool thinking = true;               // a model that must think takes false as its lowest effort
    std::string reasoning_effort = {};  // none or one of kEfforts; empty for the format's default
    std::string tools = {};             // a JSON array; empty for none
    ToolChoice tool_choice = ToolChoice::automatic;
    std::string required_tool = {};  // with ToolChoice::required; empty for any
    ResponseFormat response_format = ResponseFormat::text;
    std::string response_schema = {};         // JSON, with json_schema
    bool generation_prompt = true;            // end by opening the assistant's turn
    std::optional<bool> clear_thinking = {};  // drop the reasoning before the user's last turn
    bool continue_final_message = false;      // a prefill: leave the assistant's last message open
    std::string template_kwargs = {};  // a JSON object of more variables for the template; empty for none
    // Rendering may stop once the prompt is longer than this. Such a prompt is incomplete, and only shows
    // that the limit was passed.
    int64_t max_prompt_tokens = INT64_MAX;
};

// Reads a request in the shape of OpenAI's chat completions. The caller sets `thinking`.
ChatRequest chat_request_read(const Fields& f);
// The same from a line of `tokenize --chat`, whose other fields all go to the template as they are.
Status chat_request_parse(std::string_view json_line, ChatRequest* request);

// The text that stands for a part of a message that the model cannot see, by the part's type.
std::string unseen_content(std::string_view type);

// How a model writes a tool call.
enum class CallFormat {
    none,  // in no way that we can parse
    kimi_k3,
    deepseek_v32,
    deepseek_v4,
    deepseek_v41,
    glm,
    hy4,       // GLM's calls, all within <tool_calls>
    hermes,    // <tool_call>{"name": ..., "arguments": {...}}</tool_call>
    qwen_xml,  // <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
    llama3,    // {"name": ..., "parameters": {...}} as the whole answer, perhaps after <|python_tag|>
    granite,   // <|tool_call|>[{"name": ..., "arguments": {...}}]
};

inline bool has_glm_calls(CallFormat calls) { return calls == CallFormat::glm || calls == CallFormat::hy4; }

// How one of DeepSeek's formats spells what follows the marker of a tag, given V4's spelling.
std::string dsml_spelling(CallFormat calls, std::string_view text);

struct ChatFormat {
    CallFormat calls = CallFormat::none;
    bool can_think = false;
    bool must_think = false;
    bool pads_think = false;  // the newlines around <think> and </think> belong to the format, as in Qwen3
    std::vector<std::string> efforts = {};  // the model's own levels, from the lowest up
    std::vector<int32_t> stop_ids = {};
    // Absent for the built-in formats of Kimi K3 and DeepSeek.
    std::optional<ChatTemplates> templates = {};
    bool has_revised_efforts = false;  // DeepSeek V4 from 0731 on
};

// `model_type` is config.json's. Kimi K3 always gets its built-in format, and DeepSeek does unless a
// safetensors folder has a template. Every other model needs a template.
Status chat_format_load(const std::string& folder, std::string_view model_type, const Tokenizer& tokenizer,
                        ChatFormat* format);
bool is_stop(const ChatFormat& format, int32_t id);

// Where the first token of a reply belongs.
enum class ReplyStart {
    content,
    reasoning,
    undecided,  // the model may open its reasoning itself
};

struct Prompt {
    std::string text;  // for people: encoding it would not give the ids
    std::vector<int32_t> ids;
    // Lengths of `ids` that later prompts are likely to share; 0 if there is no such place.
    int64_t system_end = 0;  // the start of the first user turn
    int64_t turns_end = 0;   // the end of the messages, if history may render what follows differently
    ReplyStart reply_start = ReplyStart::content;
    bool continues = false;  // the reply goes on from a prefill
};

// Replaces *prompt. Control tokens come from the format alone, never from the request's text.
Status chat_render(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request,
                   Prompt* prompt);

}  // namespace spillway
