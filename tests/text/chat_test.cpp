#include "text/chat.h"

#include <algorithm>
#include "text/chat_support.h"

namespace spillway::chat_tests {
namespace {

TEST_CASE("K3 keeps reasoning in every turn when thinking, and in none otherwise") {
    const Chat chat("kimi_k3");
    CHECK(
        shown(chat, kTalk + R"(,"thinking":false})") ==
        R"((message role="user") Hi (/message)$(message role="assistant")(response)Yes?(/response)(/message)$)"
        R"((message role="user")Bye(/message)$(message role="assistant")(response))");
    const std::string thinking = shown(chat, kTalk + R"(,"reasoning_effort":"low"})");
    CHECK(thinking.starts_with(R"((message role="system" type="thinking-effort"))"));
    CHECK(holds(thinking, "`thinking_effort=low`.(/message)$"));
    CHECK(holds(thinking, "(think)Hm.(/think)(response)Yes?"));
    CHECK(thinking.ends_with(R"((message role="assistant")(think))"));
    CHECK(holds(shown(chat, R"({"messages":[{"role":"assistant","reasoning":" \n","name":"A&\"B"}]})"),
                R"(name="A&amp;&quot;B")(think)(/think)(response)(/response))"));
}

TEST_CASE("K3 tokenises each text part alone; the small formats join them") {
    const ChatRequest parts = {.messages = {{.role = "user", .content = {" a", "b"}}}};
    const ChatRequest joined = {.messages = {{.role = "user", .content = {" ab"}}}};
    for (const char* type : {"kimi_k3", "llama"}) {
        const Chat chat(type);
        Prompt a, b;
        REQUIRE_OK(chat_render(chat.format, chat.tokenizer, parts, &a));
        REQUIRE_OK(chat_render(chat.format, chat.tokenizer, joined, &b));
        CHECK(a.text == b.text);
        CHECK(a.ids.size() == b.ids.size() + (chat.format.style == ChatStyle::kimi_k3));
    }
}

TEST_CASE("K3 spells arguments as their source did") {
    const Chat chat("kimi_k3");
    const auto call = [&](const char* arguments) {
        const ChatRequest request = {
            .messages = {{.role = "assistant", .tool_calls = {{.name = "f", .arguments = arguments}}}}};
        Prompt prompt;
        REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &prompt));
        const std::string_view opening = R"(call tool="f" index="1"<|sep|>)";
        const size_t start = prompt.text.find(opening) + opening.size();
        return prompt.text.substr(start, prompt.text.find("<|close|>call") - start);
    };
    const auto argument = [](const char* key, const char* type, const char* value) {
        return strf(R"(<|open|>argument key="%s" type="%s"<|sep|>%s<|close|>argument<|sep|>)", key, type,
                    value);
    };
    CHECK(call(R"( { "s" : "\"},\u00e9\\" , "n":1.50e1, "a":[1,  {"]":":"}],"o":{ },"t":true,"z":null } )") ==
          argument("s", "string", "\"},é\\") + argument("n", "number", "1.50e1") +
              argument("a", "array", R"([1,  {"]":":"}])") + argument("o", "object", "{ }") +
              argument("t", "boolean", "true") + argument("z", "null", "null"));
    for (const char* nothing : {"", " ", "{}", "{ }"}) CHECK(call(nothing).empty());
    for (const char* other : {"[1]", "{\"a\":", "{} x"})
        CHECK(call(other) == strf(R"(<|open|>json type="object"<|sep|>%s<|close|>json<|sep|>)", other));
}

TEST_CASE("K3 puts tool results in the order of the calls when it can") {
    const Chat chat("kimi_k3");
    const std::string calls = R"({"messages":[{"role":"assistant","tool_calls":[
        {"id":"1","function":{"name":"f"}},{"id":"2","function":{"name":"g","arguments":{"k":1}}}]},
        {"role":"tool","tool_call_id":"2","content":"B"},)";
    CHECK(holds(shown(chat, calls + R"({"role":"tool","tool_call_id":"1","name":"x","content":"A"}]})"),
                R"(tool="f" index="1")A(/message)$(message role="tool" tool="g" index="2")B)"));
    CHECK(holds(shown(chat, calls + R"({"role":"tool","tool_call_id":"9","name":"x","content":"A"}]})"),
                R"(tool="f" index="1")B(/message)$(message role="tool" tool="x" index="2")A)"));
    Prompt prompt;
    CHECK_FAILS(render(chat, calls + R"({"role":"tool"},{"role":"tool"}]})", &prompt), "answers no call");
}

TEST_CASE("K3 declares tools first and constraints last, with sorted keys") {
    const std::string text = shown(Chat("kimi_k3"), kHi + R"(,"tools":[{"b":[{"z":"é","Z":{}}],"a":0.5}],
        "tool_choice":"none","response_format":{"type":"json_schema","json_schema":{"schema":{"y":1,"x":[]}}}})");
    size_t at = 0;
    for (const char* part : {"tool-declare", R"([{"a":0.5,"b":[{"Z":{},"z":"é"}]}])", "thinking_effort=max",
                             "Hi", "MUST NOT call any tools", "response-format", R"({"x":[],"y":1})"}) {
        at = text.find(part, at);
        CHECK_MESSAGE(at != text.npos, part);
    }
}

TEST_CASE("ChatML takes its default system prompt from the template") {
    Chat chat("llama");
    const std::string hi = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    CHECK(shown(chat, kHi + "}") == hi);
    REQUIRE_OK(use_template(chat, R"({{ '<|im_start|>system\nYou\'re "it".<|im_end|>\n' }})" + kChatml));
    CHECK(shown(chat, kHi + "}") == "<|im_start|>system\nYou're \"it\".<|im_end|>\n" + hi);
    CHECK(shown(chat, R"({"messages":[{"role":"system","content":"S"}],"add_generation_prompt":false})") ==
          "<|im_start|>system\nS<|im_end|>\n");
    CHECK_FALSE(chat.format.can_think);
}

TEST_CASE("Qwen3 drops earlier reasoning, and closes an empty think to switch it off") {
    Chat chat("llama");
    REQUIRE_OK(use_template(chat, kQwen3));
    const std::string talk =
        "<|im_start|>user\n Hi <|im_end|>\n<|im_start|>assistant\nYes?<|im_end|>\n"
        "<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n";
    CHECK(shown(chat, kTalk + "}") == talk);
    CHECK(shown(chat, kTalk + R"(,"thinking":false})") == talk + "<think>\n\n</think>\n\n");
    REQUIRE_OK(use_template(chat, kQwen3Thinking));
    CHECK(shown(chat, kTalk + R"(,"thinking":false})") == talk + "<think>\n");
}

TEST_CASE("ChatML declares tools in the system turn, and gives their results one user turn") {
    const std::string text = shown(Chat("llama"), R"({"tools":[{"function":{"name":"f"}}],"messages":[
        {"role":"system","content":"S"},{"role":"user","content":"Go"},
        {"role":"assistant","content":"So.","tool_calls":[
            {"function":{"name":"f","arguments":"{\"k\":[1,2]}"}},{"function":{"name":"g"}}]},
        {"role":"tool","content":"A"},{"role":"tool","content":"B"}]})");
    CHECK(text.starts_with("<|im_start|>system\nS\n\n# Tools\n\n"));
    CHECK(holds(text, "<tools>\n{\"function\": {\"name\": \"f\"}}\n</tools>\n"));
    CHECK(
        text.ends_with("<|im_start|>assistant\nSo.\n"
                       "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"k\": [1, 2]}}\n</tool_call>\n"
                       "<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call><|im_end|>\n"
                       "<|im_start|>user\n<tool_response>\nA\n</tool_response>\n"
                       "<tool_response>\nB\n</tool_response><|im_end|>\n<|im_start|>assistant\n"));
}

TEST_CASE("Llama 3 trims its turns, and from 3.1 always has a dated system turn") {
    Chat chat("llama");
    const auto header = [](const char* role) {
        return strf("<|start_header_id|>%s<|end_header_id|>\n\n", role);
    };
    const std::string talk = header("user") + "Hi<|eot_id|>" + header("assistant") + "Yes?<|eot_id|>" +
                             header("user") + "Bye<|eot_id|>" + header("assistant");
    REQUIRE_OK(use_template(chat, kLlama3));
    CHECK(shown(chat, kTalk + "}") == "<|begin_of_text|>" + talk);
    CHECK(is_stop(chat.format, find_control(chat.tokenizer, "<|eot_id|>")));
    REQUIRE_OK(use_template(chat, kLlama31));
    CHECK(shown(chat, kTalk + "}") ==
          "<|begin_of_text|>" + header("system") +
              "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n<|eot_id|>" + talk);
    CHECK(trim_spaces("\u3000\x1c a b\u00a0\n") == "a b");
}

TEST_CASE("Granite's default system prompt gives the date") {
    Chat chat("llama");
    REQUIRE_OK(use_template(chat, kGranite));
    const std::string text = shown(chat, kHi + "}");
    CHECK(text.starts_with("<|start_of_role|>system<|end_of_role|>It is "));
    CHECK(holds(text, ", 2"));
    CHECK(
        text.ends_with(". You are a helpful AI assistant.<|end_of_text|>\n"
                       "<|start_of_role|>user<|end_of_role|>Hi<|end_of_text|>\n"
                       "<|start_of_role|>assistant<|end_of_role|>"));
}

TEST_CASE("a missing or unknown template is an error") {
    Chat chat("llama");
    const std::string folder = chat.folder.path;
    const auto load = [&](const char* type) {
        return chat_format_load(folder, type, chat.tokenizer, &chat.format);
    };
    CHECK_FAILS(load("kimi_k3"), "no <|open|> token");
    REQUIRE_OK(write_file(folder + "/tokenizer_config.json", "{}"));
    CHECK_FAILS(load("llama"), "no chat template");
    REQUIRE_OK(write_file(folder + "/tokenizer_config.json",
                          R"({"chat_template":[{"name":"default","template":"[INST]"}]})"));
    CHECK_FAILS(load("llama"), "unknown chat template");
    for (const std::string& source : {"{{ bos_token }}" + kChatml, kChatml + "<think>", kChatmlTurns,
                                      kLlama3 + "{{ 'system' }}", std::string("{# '"), std::string("'\\")})
        CHECK_FAILS(use_template(chat, source), "unknown chat template");
}

TEST_CASE("stops are the format's own, and the control tokens that generation_config.json names") {
    Chat chat("kimi_k3");
    REQUIRE_OK(write_file(chat.folder.path + "/generation_config.json", R"({"eos_token_id":[2,999,5000]})"));
    REQUIRE_OK(chat_format_load(chat.folder.path, "kimi_k3", chat.tokenizer, &chat.format));
    CHECK(chat.format.stop_ids == std::vector<int32_t>{find_control(chat.tokenizer, "<|end_of_msg|>"),
                                                       find_control(chat.tokenizer, "[EOS]"), 999});
}

TEST_CASE("a request that cannot be honoured is refused by name") {
    Chat kimi("kimi_k3"), small("llama");
    Prompt p;
    CHECK_FAILS(render(kimi, "{", &p), "not valid JSON");
    CHECK_FAILS(render(kimi, "{}", &p), "messages is missing");
    CHECK_FAILS(render(kimi, R"({"messages":[]})", &p), "no messages");
    CHECK_FAILS(render(kimi, R"({"messages":"Hi"})", &p), "array of objects");
    CHECK_FAILS(render(kimi, R"({"messages":[{"role":"pilot"}]})", &p), "pilot");
    CHECK_FAILS(render(kimi, R"({"messages":[{"role":"user","content":7}]})", &p), "messages[0].content");

    CHECK_FAILS(render(kimi, kHi + R"(,"reasoning_effort":"medium"})", &p), "medium");
    CHECK_FAILS(render(kimi, kHi + R"(,"tool_choice":"all"})", &p), "tool_choice");
    CHECK_FAILS(render(kimi, kHi + R"(,"response_format":{"type":"json_schema"}})", &p), "schema is missing");
    CHECK_FAILS(render(small, kHi + R"(,"tools":[{}]})", &p), "tools");
    REQUIRE_OK(use_template(small, kLlama3));
    CHECK_FAILS(render(small, R"({"messages":[{"role":"tool"}]})", &p), "tool message");
    const ChatRequest latin1 = {.messages = {{.role = "user", .content = {"caf\xE9"}}}};
    CHECK_FAILS(chat_render(small.format, small.tokenizer, latin1, &p), "not UTF-8");
}

TEST_CASE("no field of a request can forge a control token") {
    const auto check = [](const Chat& chat) {
        const auto controls = [&](const std::string& text) {
            ChatRequest request = {.messages = {{.role = "system", .content = {text}},
                                                {.role = "user", .content = {text}, .name = text},
                                                {.role = "assistant", .content = {text}, .reasoning = text}}};
            const ChatStyle style = chat.format.style;
            if (style != ChatStyle::llama3 && style != ChatStyle::granite) {
                const std::string object = strf(R"({"%s":"%s"})", text.c_str(), text.c_str());
                request.tools = R"([{"function":)" + object + "}]";
                request.messages.back().tool_calls = {{"1", text, object}, {"2", text, text}};
                request.messages.push_back({.role = "tool", .content = {text}, .tool_call_id = "1"});
            }
            Prompt prompt;
            REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &prompt));
            std::erase_if(prompt.ids, [&](int32_t id) { return !is_control(chat.tokenizer, id); });
            return prompt.ids;
        };
        std::string spellings;
        for (int32_t id = 0; id < token_count(chat.tokenizer); id++)
            if (is_control(chat.tokenizer, id)) spellings += token_bytes(chat.tokenizer, id);
        CHECK(controls(spellings) == controls("x"));
    };
    for (const char* type : {"kimi_k3", "glm_moe_dsa", "deepseek_v32", "deepseek_v4"}) check(Chat(type));
    Chat chat("llama");
    for (const std::string& source : {kChatml, kQwen3, kLlama31, kGranite}) {
        REQUIRE_OK(use_template(chat, source));
        check(chat);
    }
}

}  // namespace
}  // namespace spillway::chat_tests
