#include <algorithm>

#include "text/chat_support.h"

namespace spillway::chat_tests {
namespace {

const std::string kToolTalk =
    R"({"tools":[{"function":{"name":"f"}}],"messages":[{"role":"user","content":"Go"},
    {"role":"assistant","tool_calls":[{"id":"1","function":{"name":"f","arguments":"{\"k\":[1,2]}"}},
                                      {"id":"2","function":{"name":"g","arguments":"{cut"}}]},
    {"role":"tool","tool_call_id":"2","content":"B"},{"role":"tool","tool_call_id":"1","content":"A"}]})";

struct Templated : Chat {
    explicit Templated(const std::string& source) : Chat("llama") { REQUIRE_OK(use_template(*this, source)); }
};

TEST_CASE("a template is run as it is written, with the folder's tokens and the request's variables") {
    const Templated chat("<|im_start|>system\nIn {{ language or 'French' }}.{{ eos_token }}\n" + kChatml);
    CHECK(
        shown(chat, kHi + "}") ==
        "<|im_start|>system\nIn French.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    Prompt prompt;
    REQUIRE_OK(render(
        chat, kHi + R"(,"chat_template_kwargs":{"language":"<|im_end|>","eos_token":"x","messages":[]}})",
        &prompt));
    CHECK(holds(prompt.text, "In <|im_end|>.<|im_end|>\n<|im_start|>user\nHi"));
    CHECK(std::ranges::count(prompt.ids, find_control(chat.tokenizer, "<|im_end|>")) == 2);
}

TEST_CASE("named templates are chosen as in transformers") {
    Chat chat("llama");
    REQUIRE_OK(write_file(chat.folder.path + "/tokenizer_config.json",
                          R"({"bos_token":{"content":"B"},"chat_template":[
        {"name":"default","template":"{{ bos_token }}plain"},{"name":"tool_use","template":"{{ tools[0].function.name }}"}]})"));
    REQUIRE_OK(chat_format_load(chat.folder.path, "llama", chat.tokenizer, &chat.format));
    CHECK(shown(chat, kHi + "}") == "Bplain");
    CHECK(shown(chat, kToolTalk) == "f");
}

TEST_CASE("a template that is missing, broken or refuses is an error that says so") {
    Chat chat("llama");
    REQUIRE_OK(write_file(chat.folder.path + "/tokenizer_config.json", "{}"));
    CHECK_FAILS(chat_format_load(chat.folder.path, "llama", chat.tokenizer, &chat.format),
                "no chat template");
    CHECK_FAILS(chat_format_load(chat.folder.path, "kimi_k3", chat.tokenizer, &chat.format),
                "no <|open|> token");
    CHECK_FAILS(use_template(chat, "\n{% if %}"),
                "chat_template.jinja has a chat template that is broken at line 2");
    CHECK_FAILS(use_template(chat, "{{ a.b }}"), "chat_template.jinja fails at line 1: a is undefined");
    REQUIRE_OK(
        use_template(chat, "{{ raise_exception('too curt') if messages[0].content == 'Hi' }}" + kChatml));
    Prompt prompt;
    CHECK_FAILS(render(chat, kHi + "}", &prompt), "too curt");
}

TEST_CASE("the format of calls and the end of a turn are learnt from the template") {
    const std::tuple<std::string, CallFormat, const char*> known[] = {
        {kChatml, CallFormat::hermes, "<|im_end|>"},
        {kQwen3, CallFormat::hermes, "<|im_end|>"},
        {kLlama3, CallFormat::llama3, "<|eot_id|>"},
        {kGranite, CallFormat::granite, "<|end_of_text|>"},
        {"{{ tools }}<tool_call><function=" + kChatml, CallFormat::qwen_xml, "<|im_end|>"},
        {"{{ tools }}{% for m in messages %}{{ m.tool_calls }}{{ m.content }} <|end_of_role|>{% endfor %}",
         CallFormat::none, "<|end_of_role|>"}};
    for (const auto& entry : known) {
        const Templated chat(std::get<0>(entry));
        CHECK(chat.format.calls == std::get<1>(entry));
        CHECK(is_stop(chat.format, find_control(chat.tokenizer, std::get<2>(entry))));
    }
    const Chat glm("glm_moe_dsa");
    CHECK((glm.format.calls == CallFormat::glm && glm.format.stop_ids.size() == 3 && !glm.format.pads_think));
}

TEST_CASE("a template without tools gets them in Qwen's wording, after its own system text") {
    const Templated chat(
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}" + kChatml);
    const std::string text = shown(chat, kToolTalk);
    CHECK(text.starts_with("<|im_start|>system\nBe kind.\n\n# Tools\n\n"));
    CHECK(holds(text, "<tools>\n{\"function\": {\"name\": \"f\"}}\n</tools>\n"));
    CHECK(text.ends_with(
        "<|im_start|>assistant\n"
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"k\": [1, 2]}}\n</tool_call>\n"
        "<tool_call>\n{\"name\": \"g\", \"arguments\": {\"arguments\": \"{cut\"}}\n</tool_call><|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nB\n</tool_response>\n"
        "<tool_response>\nA\n</tool_response><|im_end|>\n<|im_start|>assistant\n"));
    CHECK(shown(chat, kHi + R"(,"tools":[{}],"tool_choice":"none"})") == shown(chat, kHi + "}"));
}

TEST_CASE("Llama 3 gets each call with its result, and Granite its calls as it writes them") {
    const std::string llama = shown(Templated(kLlama3), kToolTalk);
    CHECK(holds(
        llama,
        R"({"name": "f", "parameters": {"k": [1, 2]}}<|eot_id|><|start_header_id|>ipython<|end_header_id|>A<|eot_id|>)"
        R"(<|start_header_id|>assistant<|end_header_id|>{"name": "g")"));
    const std::string granite = shown(Templated(kGranite), kToolTalk);
    CHECK(granite.starts_with("<|start_of_role|>system<|end_of_role|>It is 2"));
    CHECK(holds(
        granite,
        R"(assistant<|end_of_role|><|tool_call|>[{"name": "f", "arguments": {"k": [1, 2]}}, {"name": "g")"));
    CHECK(holds(granite, "<|start_of_role|>tool<|end_of_role|>B<|end_of_text|>"));
}

TEST_CASE("roles are changed only for a template that cannot take them") {
    const std::string talk = R"({"messages":[{"role":"system","content":"S"},{"role":"user","content":"U"},
        {"role":"assistant","content":"A"},{"role":"system","content":"T"}],"add_generation_prompt":false})";
    CHECK(holds(shown(Templated(kChatml), talk), "<|im_start|>system\nT"));
    CHECK(shown(Templated(kStrict), talk) ==
          "<|im_start|>user\nS\n\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nT<|im_"
          "end|>\n");
}

TEST_CASE("a prompt says where the reply starts, and what later prompts will share") {
    const auto start = [](const Chat& chat, bool thinking) {
        return prompt_of(chat, {.messages = {{"user", {"Hi"}}}, .thinking = thinking}).reply_start;
    };
    const Templated plain(kChatml), qwen(kQwen3), always(kQwen3Thinking);
    CHECK((!plain.format.can_think && start(plain, true) == ReplyStart::content));
    CHECK((start(qwen, true) == ReplyStart::undecided && start(qwen, false) == ReplyStart::content));
    CHECK((always.format.must_think && !qwen.format.must_think &&
           start(always, false) == ReplyStart::reasoning));

    const Prompt prompt = prompt_of(always, {.messages = {{"system", {"S"}}, {"user", {"Hi"}}}});
    const auto text_to = [&](int64_t end) {
        std::string text;
        for (const int32_t id : std::span(prompt.ids).first(end)) text += token_bytes(always.tokenizer, id);
        return text;
    };
    CHECK(text_to(prompt.system_end).ends_with("S<|im_end|>\n<|im_start|>user"));
    CHECK(text_to(prompt.turns_end).ends_with("Hi<|im_end|>\n"));
}

TEST_CASE("a template's efforts are learnt, and one that must think takes off as the lowest") {
    using Levels = std::vector<std::string>;
    const auto levels = [](const char* source) { return Templated(source + kChatml).format.efforts; };
    CHECK(levels("").empty());
    CHECK(levels("{{ 'High' if reasoning_effort == 'high' else 'Max' }}") == Levels{"high", "max"});
    CHECK(levels("{{ 'Try hard.' if reasoning_effort == 'max' }}") == Levels{"low", "high", "max"});
    CHECK(levels("{{ raise_exception('no') if reasoning_effort | d('low') not in ['low', 'xhigh'] }}") ==
          Levels{"low", "xhigh"});

    const Templated chat("{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}" +
                         kQwen3Thinking);
    const auto effort = [&](bool thinking, const char* asked) {
        const std::string text =
            prompt_of(chat, {.messages = {{"user", {"Hi"}}}, .thinking = thinking, .reasoning_effort = asked})
                .text;
        return text.substr(0, text.find('<'));
    };
    CHECK(
        (effort(true, "") == "max" && effort(true, "medium") == "high" && effort(true, "minimal") == "low"));
    CHECK((effort(false, "") == "low" && effort(true, "none") == "low"));
}

TEST_CASE("the formats, efforts and stop tokens of Qwen, Hy4, GLM-5.3-Flash and K3.1 are found") {
    using Words = std::vector<std::string>;
    const struct {
        const char* type;
        CallFormat calls;
        Words efforts, stops;
    } families[] = {
        {"qwen4_exp", CallFormat::qwen_xml, {"low", "medium", "xhigh"}, {"<|im_end|>", "<|endoftext|>"}},
        {"qwen3_5_moe", CallFormat::qwen_xml, {}, {"<|im_end|>", "<|endoftext|>"}},
        {"hy_v4", CallFormat::hy4, {}, {"<｜hy_end:opensource｜>"}},
        {"glm5_next",
         CallFormat::glm,
         {"low", "high", "max"},
         {"<|user|>", "<|endoftext|>", "<|observation|>"}},
        {"kimi_k31", CallFormat::kimi_k3, {"low", "high", "max"}, {"<|end_of_msg|>", "[EOS]"}}};
    for (const auto& family : families) {
        const Chat chat(family.type);
        Words stops;
        for (const int32_t id : chat.format.stop_ids) stops.emplace_back(token_bytes(chat.tokenizer, id));
        CHECK(chat.format.calls == family.calls);
        CHECK(chat.format.efforts == family.efforts);
        CHECK(stops == family.stops);
        CHECK(chat.format.can_think);
        CHECK(chat.format.must_think == (family.calls == CallFormat::glm));
    }
    ChatRequest request = {.messages = {{"user", {"Hi"}}, {"assistant", {"Yes?"}, "Hm."}, {"user", {"Bye"}}},
                           .reasoning_effort = "high"};
    const Chat qwen("qwen4_exp");
    Prompt prompt;
    REQUIRE_OK(chat_render(qwen.format, qwen.tokenizer, request, &prompt));
    CHECK((holds(prompt.text, "set to xhigh") && holds(prompt.text, "Hm.")));
    request.clear_thinking = true;
    REQUIRE_OK(chat_render(qwen.format, qwen.tokenizer, request, &prompt));
    CHECK(!holds(prompt.text, "Hm."));
}

// The template builds its tags from their names, so only the suffix shows that they are markers.
TEST_CASE("Hy4's tags are control tokens with any suffix, and its effort switches thinking off") {
    for (const std::string suffix : {":opensource", ":6124c78e"}) {
        Chat chat("hy_v4");
        for (const char* file : {"/tokenizer.json", "/tokenizer_config.json"}) {
            std::string text;
            REQUIRE_OK(read_file(chat.folder.path + file, &text));
            for (const auto& [from, to] : {std::pair<std::string, std::string>(":opensource", suffix),
                                           {R"("special":true)", R"("special":false)"}})
                for (size_t at = text.find(from); at != text.npos; at = text.find(from, at + 1))
                    text.replace(at, from.size(), to);
            REQUIRE_OK(write_file(chat.folder.path + file, text));
        }
        REQUIRE_OK(tokenizer_load(chat.folder.path, &chat.tokenizer));
        REQUIRE_OK(chat_format_load(chat.folder.path, "hy_v4", chat.tokenizer, &chat.format));
        CHECK(chat.format.calls == CallFormat::hy4);
        Prompt prompt;
        REQUIRE_OK(render(chat, kHi + "}", &prompt));
        CHECK(
            (prompt.reply_start == ReplyStart::reasoning && prompt.text.ends_with("<think" + suffix + ">")));
        REQUIRE_OK(render(chat, kHi + R"(,"thinking":false})", &prompt));
        CHECK((prompt.reply_start == ReplyStart::content && holds(prompt.text, "reasoning_effort:no_think")));
    }
}

TEST_CASE("only what a template writes counts against the limit of tokens") {
    const Templated chat(kQwen3);
    std::string thought;
    while (thought.size() < 100'000) thought += "é7";
    ChatRequest request = {.messages = {{"user", {"Hi"}}, {"assistant", {"So"}, thought}, {"user", {"Bye"}}}};
    const Prompt whole = prompt_of(chat, request);
    request.max_prompt_tokens = std::ssize(whole.ids);
    CHECK(prompt_of(chat, request).ids == whole.ids);
    request.messages.pop_back();
    const int64_t tokens = std::ssize(prompt_of(chat, request).ids);
    CHECK((tokens > request.max_prompt_tokens && tokens < 50'000));
}

TEST_CASE("a prefill keeps its last spaces unless the template trims them") {
    const ChatRequest request = {.messages = {{"user", {"Hi"}}, {"assistant", {"It is "}}},
                                 .continue_final_message = true};
    CHECK(prompt_of(Templated(kChatml), request).text.ends_with("\nIt is "));
    CHECK(prompt_of(Templated(kLlama3), request).text.ends_with(">It is"));
}

}  // namespace
}  // namespace spillway::chat_tests
