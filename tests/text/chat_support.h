// A synthetic model's chat format, and ways to render and parse with it.
#pragma once

#include "base/file.h"
#include "base/unicode.h"
#include "support.h"
#include "text/chat.h"
#include "text/synthetic.h"
#include "text/templates.h"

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

inline Prompt prompt_of(const Chat& chat, const ChatRequest& request) {
    Prompt prompt;
    REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &prompt));
    return prompt;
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
