#include "text/reply.h"

#include <random>

#include "text/chat_support.h"

namespace spillway::chat_tests {
namespace {

// Feeds text one byte a token; what looks like <a marker>, or ｜DSML｜, is the control token.
ReplyPiece parse(const Chat& chat, bool thinking, std::string_view generated) {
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

void check_round_trip(const Chat& chat, bool thinking, const std::string& generated,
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

TEST_CASE("a parsed reply renders back to the bytes that were generated") {
    const Chat kimi("kimi_k3");
    const std::string end = "<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>";
    check_round_trip(kimi, true, "\n想\n<|close|>think<|sep|><|open|>response<|sep|> 🌊\n" + end,
                     {"\n想\n", " 🌊\n"});
    check_round_trip(kimi, false, "think" + end, {"", "think"});

    Chat chat("llama");
    check_round_trip(chat, true, "\n é \n<|im_end|>", {"", "\n é \n"});
    REQUIRE_OK(use_template(chat, kQwen3));
    check_round_trip(chat, true, "<think>\na\n\nb\n</think>\n\nc\n\nd\n<|im_end|>", {"a\n\nb", "c\n\nd\n"});
    check_round_trip(chat, false, "c<|im_end|>", {"", "c"});
}

TEST_CASE("tool markup reaches neither channel, wherever the reply is cut") {
    const Chat kimi("kimi_k3");
    const std::string calls =
        "<|open|>tools<|sep|><|open|>call tool=\"f\"<|sep|><|open|>argument key=\"k\"<|sep|>v"
        "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>";
    for (size_t end = 0; end <= calls.size(); end++) {
        const std::string head = calls.substr(0, end);
        if (std::count(head.begin(), head.end(), '<') != std::count(head.begin(), head.end(), '>')) continue;
        const ReplyPiece reply = parse(kimi, true, "a" + head);
        CHECK(reply.reasoning + "|" + reply.content == "a|");
    }
    Chat chat("llama");
    REQUIRE_OK(use_template(chat, kQwen3));
    CHECK(parse(chat, false, "a<tool_call>{}</tool_call>b").content == "ab");
}

TEST_CASE("pieces are whole characters, whatever the model generates") {
    const Chat chat("kimi_k3");
    CHECK(parse(chat, false, "a\xE4\xB8z\x80\xF0\x9F").content == "a\uFFFDz\uFFFD\uFFFD");
    CHECK(parse(chat, true, "\xE4<|close|>think<|sep|>\xB8\xAD").reasoning == "\uFFFD");

    std::mt19937 random(4);
    ReplyParser parser = reply_begin(chat.format, chat.tokenizer, true);
    for (int i = 0; i < 5000; i++) {
        if (i % 50 == 0) parser = reply_begin(chat.format, chat.tokenizer, i % 100 == 0);
        const ReplyPiece piece = reply_feed(parser, int32_t(random() % (i % 2 ? 256 : 1100)) - 1);
        const std::string text = piece.reasoning + piece.content;
        REQUIRE(valid_utf8_bytes(text) == text.size());
        REQUIRE(!holds(text, "<|reserved"));
    }
}

TEST_CASE("replies of GLM and DeepSeek render back to the bytes that were generated") {
    Chat glm("glm_moe_dsa");
    check_round_trip(glm, true, "a</think>b\n\nc", {"a", "b\n\nc"});
    check_round_trip(glm, false, "b", {"", "b"});
    for (const char* type : {"deepseek_v32", "deepseek_v4"}) {
        const Chat chat(type);
        check_round_trip(chat, true, "\na\n\n</think>\n\n<b>\n\n<<｜end▁of▁sentence｜>",
                         {"\na\n\n", "\n\n<b>\n\n<"});
        check_round_trip(chat, false, "1 < 2\n", {"", "1 < 2\n"});
    }
}

TEST_CASE("the tool markup of GLM and DeepSeek reaches neither channel") {
    const auto both = [](const Chat& chat, const std::string& generated) {
        const ReplyPiece reply = parse(chat, true, generated);
        return reply.reasoning + "|" + reply.content;
    };
    const Chat glm("glm_moe_dsa"), v4("deepseek_v4");
    CHECK(
        both(glm, "a</think>b<tool_call>f<arg_key>k</arg_key><arg_value></think>v</arg_value></tool_call>") ==
        "a|b");
    CHECK(both(glm, "a<tool_call>f<arg_key>k") == "a|");
    std::string cut;
    for (const char* more : {"\n\n<", "｜DSML｜", "tool_calls>\n<", "｜DSML｜invoke name=\"f\">\n",
                             "</｜DSML｜invoke>\n", "</｜DSML｜tool_calls>", "<｜end▁of▁sentence｜>"}) {
        cut += more;
        CHECK(both(v4, "a</think>b\n" + cut) == "a|b\n");
        CHECK(both(v4, "a" + cut) == "a|");
    }
    CHECK(both(v4, "a</think>b<｜DSML｜tool_calls></think>v") == "a|b");
    CHECK(both(v4, "a<｜DSML｜tool_calls></think>b") == "a|b");
}

}  // namespace
}  // namespace spillway::chat_tests
