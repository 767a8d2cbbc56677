#include "text/chat.h"

#include <algorithm>
#include <array>
#include <random>
#include "text/chat_support.h"

namespace spillway::chat_tests {
namespace {

void for_each_format(void (*check)(const Chat&)) {
    for (const std::string type : {"kimi_k3", "glm_moe_dsa", "glm5_next", "deepseek_v32", "deepseek_v4",
                                   "deepseek_v41", "qwen4_exp", "qwen3_5_moe", "hy_v4"}) {
        CAPTURE(type);
        check(Chat(type.c_str()));
    }
    Chat chat("llama");
    for (const std::string& source : {kChatml, kQwen3, kLlama3, kGranite, kStrict}) {
        CAPTURE(source);
        REQUIRE_OK(use_template(chat, source));
        check(chat);
    }
}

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
        const Prompt a = prompt_of(chat, parts);
        const Prompt b = prompt_of(chat, joined);
        CHECK(a.text == b.text);
        CHECK(a.ids.size() == b.ids.size() + (chat.format.calls == CallFormat::kimi_k3));
    }
}

TEST_CASE("K3 spells arguments as their source did") {
    const Chat chat("kimi_k3");
    const auto call = [&](const char* arguments) {
        const ChatRequest request = {
            .messages = {{.role = "assistant", .tool_calls = {{.name = "f", .arguments = arguments}}}}};
        const Prompt prompt = prompt_of(chat, request);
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
    CHECK(holds(shown(chat, calls + R"({"role":"tool"},{"role":"tool"}]})"), R"(tool="unknown" index="3")"));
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

TEST_CASE("K3 declares a message's tools where that message is") {
    const std::string text = shown(Chat("kimi_k3"), R"({"thinking":false,"tools":[{"a":1}],"messages":[
        {"role":"user","content":"Hi"},{"role":"system","content":"","tools":[{"b":2}]}]})");
    CHECK(holds(text, "JSONSchema.\n\n```json\n[{\"a\":1}]\n```(/message)$(message role=\"user\")Hi"));
    CHECK(holds(text, "extended tools.\n\n```json\n[{\"b\":2}]\n```(/message)$(message role=\"assistant\")"));
}

TEST_CASE("every effort becomes the model's nearest, and the higher on a tie") {
    const Chat kimi("kimi_k3"), v32("deepseek_v32");
    const auto at = [](const Chat& chat, const char* effort) {
        return shown(chat, kHi + strf(R"(,"reasoning_effort":"%s"})", effort));
    };
    CHECK(at(kimi, "minimal") == at(kimi, "low"));
    CHECK(holds(at(kimi, "medium"), "effort=high"));
    CHECK(holds(at(kimi, "xhigh"), "effort=max"));
    CHECK(at(kimi, "none") == shown(kimi, kHi + R"(,"thinking":false})"));
    CHECK(at(v32, "high") == shown(v32, kHi + "}"));
    CHECK(shown(kimi, kHi + R"(,"chat_template_kwargs":{"reasoning_effort":"low"}})") == at(kimi, "low"));
}

TEST_CASE("a prefill is left open where a whole answer would go on, in every format") {
    for_each_format([](const Chat& chat) {
        ChatRequest request = {.messages = {{"user", {"Hi"}}, {"assistant", {"My colour"}, "Hm so"}}};
        const Prompt whole = prompt_of(chat, request);
        request.continue_final_message = true;
        Prompt open = prompt_of(chat, request);
        CHECK(open.text == whole.text.substr(0, whole.text.find("colour") + 6));
        CHECK((open.continues && open.reply_start == ReplyStart::content));

        request.messages.back().content = {""};
        open = prompt_of(chat, request);
        if (chat.format.can_think) CHECK(open.text == whole.text.substr(0, whole.text.find("Hm so") + 5));
        CHECK((open.reply_start == ReplyStart::reasoning) == chat.format.can_think);

        request.messages.back().reasoning.clear();
        open = prompt_of(chat, request);
        const Prompt fresh = prompt_of(chat, {.messages = {{"user", {"Hi"}}}});
        CHECK((open.ids == fresh.ids && !open.continues));
    });
}

TEST_CASE("any order of roles gives a prompt that holds every message, in every format") {
    for_each_format([](const Chat& chat) {
        std::mt19937 random(5);
        for (int round = 0; round < 60; round++) {
            ChatRequest request = {.tools = round % 2 ? R"([{"function":{"name":"f"}}])" : ""};
            std::string roles;
            for (size_t i = 0, count = 1 + random() % 6; i < count; i++) {
                const char* role = std::array{"system", "user", "assistant", "tool"}[random() % 4];
                request.messages.push_back({role, {strf("word%zu.", i)}});
                roles += role[0];
            }
            CAPTURE(roles);
            const Prompt prompt = prompt_of(chat, request);
            for (const Message& message : request.messages) CHECK(holds(prompt.text, message.content[0]));
        }
    });
}

TEST_CASE("rendering stops soon after the limit of tokens, in every format") {
    for_each_format([](const Chat& chat) {
        ChatRequest request = {.messages = {{"user", {std::string(600'000, '7')}}}, .max_prompt_tokens = 100};
        const Prompt prompt = prompt_of(chat, request);
        CHECK((prompt.ids.size() > 100 && prompt.ids.size() < 300'000));
    });
}

TEST_CASE("messages are read as clients write them, and what the model cannot see is named") {
    ChatRequest request;
    REQUIRE_OK(chat_request_parse(R"({"tools":[{"type":"web_search"}],"messages":[
        {"role":"developer","content":["a",{"type":"input_text","text":"b"},{"type":"image_url"}]},
        {"role":"assistant","content":[{"type":"thinking","thinking":"Hm"}],"function_call":{"name":"f","arguments":[1]}},
        {"role":"function","content":{"ok":1}},{"role":"assistant","content":"So","prefix":true}],
        "response_format":{"type":"json_object","schema":{"const":1}}})",
                                  &request));
    const std::vector<Message>& m = request.messages;
    CHECK(m[0].content == std::vector<std::string>{"a", "b", "[image left out: this model reads only text]"});
    CHECK((m[0].role == "system" && m[1].reasoning == "Hm" && m[1].tool_calls.at(0).arguments == "[1]"));
    CHECK((m[2].role == "tool" && m[2].content.at(0) == R"({"ok":1})"));
    CHECK((request.tools.empty() && request.continue_final_message &&
           request.response_schema == R"({"const":1})"));
}

TEST_CASE("tool_choice is a word, a function or a subset of the tools") {
    const auto read = [](const std::string& choice) {
        ChatRequest request;
        REQUIRE_OK(chat_request_parse(
            kHi + R"(,"tools":[{"function":{"name":"f"}},{"function":{"name":"g"}}],"tool_choice":)" +
                choice + "}",
            &request));
        return request;
    };
    CHECK(read(R"({"type":"none"})").tool_choice == ToolChoice::none);
    CHECK(read(R"({"type":"function","function":{"name":"g"}})").required_tool == "g");
    const ChatRequest subset = read(
        R"({"type":"allowed_tools","allowed_tools":{"mode":"required","tools":[{"function":{"name":"g"}}]}})");
    CHECK((subset.tool_choice == ToolChoice::required && subset.tools == R"([{"function":{"name":"g"}}])"));
}

TEST_CASE("stops are the format's own, and the tokens that generation_config.json names") {
    Chat chat("kimi_k3");
    REQUIRE_OK(
        write_file(chat.folder.path + "/generation_config.json", R"({"eos_token_id":[2,999,10,5000]})"));
    REQUIRE_OK(chat_format_load(chat.folder.path, "kimi_k3", chat.tokenizer, &chat.format));
    CHECK(chat.format.stop_ids == std::vector<int32_t>{find_control(chat.tokenizer, "<|end_of_msg|>"),
                                                       find_control(chat.tokenizer, "[EOS]"), 999, 10});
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

    CHECK_FAILS(render(kimi, kHi + R"(,"reasoning_effort":"keen"})", &p), "keen");
    CHECK_FAILS(render(kimi, kHi + R"(,"continue_final_message":true})", &p), "the assistant's");
    CHECK_FAILS(render(kimi, kHi + R"(,"tool_choice":"all"})", &p), "tool_choice");
    CHECK_FAILS(render(kimi, kHi + R"(,"response_format":{"type":"json_schema"}})", &p), "schema is missing");
    CHECK_FAILS(render(Chat("deepseek_v4"), kHi + R"(,"tools":[{}]})", &p), "tools[0]");
    const ChatRequest latin1 = {.messages = {{.role = "user", .content = {"caf\xE9"}}}};
    CHECK_FAILS(chat_render(small.format, small.tokenizer, latin1, &p), "not UTF-8");
}

TEST_CASE("no field of a request can forge a control token") {
    for_each_format([](const Chat& chat) {
        const auto controls = [&](const std::string& text) {
            ChatRequest request = {.messages = {{.role = "system", .content = {text}},
                                                {.role = "user", .content = {text}, .name = text},
                                                {.role = "assistant", .content = {text}, .reasoning = text}}};

            const std::string object = strf(R"({"%s":"%s"})", text.c_str(), text.c_str());
            request.tools = R"([{"function":)" + object + "}]";
            request.messages.back().tool_calls = {{"1", text, object}, {"2", text, text}};
            request.messages.push_back({.role = "tool", .content = {text}, .tool_call_id = "1"});
            Prompt prompt = prompt_of(chat, request);
            std::erase_if(prompt.ids, [&](int32_t id) { return !is_control(chat.tokenizer, id); });
            return prompt.ids;
        };
        std::string spellings;
        for (int32_t id = 0; id < token_count(chat.tokenizer); id++)
            if (is_control(chat.tokenizer, id)) spellings += token_bytes(chat.tokenizer, id);
        CHECK(controls(spellings) == controls("x"));
    });
}

}  // namespace
}  // namespace spillway::chat_tests
