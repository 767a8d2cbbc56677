// A synthetic model's chat format, and ways to render and parse with it.
#pragma once

#include "base/file.h"
#include "support.h"
#include "text/chat.h"
#include "text/synthetic.h"
#include "text/unicode.h"

namespace spillway::chat_tests {

struct Chat {
    TempFolder folder;
    Tokenizer tokenizer;
    ChatFormat format;

    explicit Chat(const char* model_type) {
        REQUIRE_OK(write_file(folder.path + "/config.json", "{}"));
        REQUIRE_OK(write_synthetic_tokenizer(folder.path, model_type, 1000));
        REQUIRE_OK(tokenizer_load(folder.path, &tokenizer));
        REQUIRE_OK(chat_format_load(folder.path, model_type, tokenizer, &format));
    }
};

// Templates cut down to the phrases by which the real ones are known.
inline const std::string kChatmlTurns = R"({% for message in messages %}
    {{- "<|im_start|>" + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n' }}{% endfor %})";
inline const std::string kOpens = R"({%- if add_generation_prompt %}{{ '<|im_start|>assistant\n)";
inline const std::string kChatml = kChatmlTurns + kOpens + "' }}{% endif %}";
inline const std::string kQwenTurns = kChatmlTurns + "{% if loop.index0 > ns.last_query_index %}{% endif %}";
inline const std::string kQwen3 = kQwenTurns + kOpens + R"(' }}
    {% if enable_thinking is defined and enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}
    {% endif %}{% endif %})";
inline const std::string kQwen3Thinking = kQwenTurns + kOpens + R"(<think>\n' }}{% endif %})";
inline const std::string kLlama3 = R"({{ bos_token }}{# it's a comment #}
    {{ '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + message.content | trim + '<|eot_id|>' }})";
inline const std::string kLlama31 =
    kLlama3 + R"({% set date_string = "26 Jul 2024" %}{% set system_message = "" %}
    {{ "Cutting Knowledge Date: December 2023\n" }}{{ "Today Date: " + date_string + "\n\n" }})";
inline const std::string kGranite = R"({% set system_message = "It is " + strftime_now('%B %d, %Y') + "." %}
    {% if tools %}{% else %}{% set system_message = system_message + " You are a helpful AI assistant." %}
    {{ '<|start_of_role|>' + message.role + '<|end_of_role|>' + message.content + '<|end_of_text|>\n' }})";

// Gives a synthetic llama every small format's markers, and this template.
inline Status use_template(Chat& chat, const std::string& source) {
    const std::string& folder = chat.folder.path;
    std::string json, added;
    TRY(write_synthetic_tokenizer(folder, "llama", 1000));
    TRY(read_file(folder + "/tokenizer.json", &json));
    int id = 1000;
    for (const char* marker : {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|begin_of_text|>",
                               "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|start_of_role|>",
                               "<|end_of_role|>", "<|end_of_text|>", "<|tool_call|>"})
        added += strf(R"({"id":%d,"content":"%s"},)", id++, marker);
    TRY(write_file(folder + "/tokenizer.json", json.insert(json.find('[') + 1, added)));
    TRY(write_file(folder + "/chat_template.jinja", source));
    TRY(tokenizer_load(folder, &chat.tokenizer));
    return chat_format_load(folder, "llama", chat.tokenizer, &chat.format);
}

inline Status render(const Chat& chat, const std::string& json, Prompt* prompt) {
    ChatRequest request;
    TRY(chat_request_parse(json, &request));
    return chat_render(chat.format, chat.tokenizer, request, prompt);
}

// The prompt, with K3's markers shortened to ( / ) and $.
inline std::string shown(const Chat& chat, const std::string& json) {
    Prompt prompt;
    REQUIRE_OK(render(chat, json, &prompt));
    std::string whole, brief;
    for (const int32_t id : prompt.ids) {
        const std::string_view t = token_bytes(chat.tokenizer, id);
        whole += t;
        brief += t == "<|open|>"         ? "("
                 : t == "<|close|>"      ? "(/"
                 : t == "<|sep|>"        ? ")"
                 : t == "<|end_of_msg|>" ? "$"
                                         : t;
    }
    CHECK(whole == prompt.text);
    return brief;
}

inline bool holds(const std::string& text, std::string_view part) { return text.find(part) != text.npos; }

inline const std::string kHi = R"({"messages":[{"role":"user","content":"Hi"}])";
inline const std::string kTalk = R"({"messages":[{"role":"user","content":" Hi "},
    {"role":"assistant","content":"Yes?","reasoning_content":"Hm."},
    {"role":"user","content":[{"type":"text","text":"B"},{"type":"text","text":"ye"}]}])";

}  // namespace spillway::chat_tests
