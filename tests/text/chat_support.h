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

// Feeds text one byte a token; what looks like <a marker>, or ｜DSML｜, is the control token.
inline ReplyPiece parse(const Chat& chat, bool thinking, std::string_view generated) {
    ReplyParser parser = reply_begin(chat.format, chat.tokenizer, thinking);
    ReplyPiece reply;
    const auto add = [&](const ReplyPiece& piece) {
        REQUIRE(valid_utf8_bytes(piece.reasoning) == piece.reasoning.size());
        REQUIRE(valid_utf8_bytes(piece.content) == piece.content.size());
        reply.reasoning += piece.reasoning;
        reply.content += piece.content;
    };
    while (!generated.empty()) {
        const std::string_view marker =
            generated.starts_with("｜DSML｜") ? "｜DSML｜" : generated.substr(0, generated.find('>') + 1);
        const int32_t id = find_control(chat.tokenizer, marker);
        add(reply_feed(parser, id == kNoToken ? uint8_t(generated[0]) : id));
        generated.remove_prefix(id == kNoToken ? 1 : marker.size());
    }
    add(reply_finish(parser));
    return reply;
}

inline const std::string kHi = R"({"messages":[{"role":"user","content":"Hi"}])";
inline const std::string kTalk = R"({"messages":[{"role":"user","content":" Hi "},
    {"role":"assistant","content":"Yes?","reasoning_content":"Hm."},
    {"role":"user","content":[{"type":"text","text":"B"},{"type":"text","text":"ye"}]}])";

inline void check_round_trip(const Chat& chat, bool thinking, const std::string& generated,
                             const ReplyPiece& expected) {
    const ReplyPiece reply = parse(chat, thinking, generated);
    CHECK(reply.reasoning == expected.reasoning);
    CHECK(reply.content == expected.content);

    ChatRequest request = {.messages = {{.role = "user", .content = {"Hi"}}}, .thinking = thinking};
    Prompt before, after;
    REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &before));
    request.messages.push_back(
        {.role = "assistant", .content = {reply.content}, .reasoning = reply.reasoning});
    REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &after));
    CHECK(after.text.starts_with(before.text + generated));
}

}  // namespace spillway::chat_tests
