// Replies as models really write them: untidy, cut off, or talking about their own markers.
#include <random>

#include "text/answer_tokens.h"
#include "text/reply_support.h"

namespace spillway::chat_tests {
namespace {

std::string tool(const char* name, const char* schema) {
    return strf(R"({"function": {"name": "%s", "parameters": %s}})", name, schema);
}

const std::string kFind =
    "[" + tool("find", R"({"properties": {"text": {"type": "string"}, "limit": {"type": "integer"}}})") +
    "," + tool("find_all", R"({"properties": {"of": {"type": "array"}}})") + "]";
const std::string kShoes = R"(find{"text": "red shoes", "limit": 5})";

// "reasoning|content|name{arguments}..."
std::string parsed(const Chat& chat, const std::string& text, const std::string& tools = kFind,
                   ReplyStart start = ReplyStart::content, Ending ending = Ending::stopped) {
    const Message reply = reply_message(parse_parts(chat, start, tools, spell(chat, text), ending));
    std::string all = reply.reasoning + "|" + reply.content[0] + "|";
    for (const ToolCall& call : reply.tool_calls) all += call.name + call.arguments;
    return all;
}

void check_is_text(const Chat& chat, const std::string& text) {
    CHECK(parsed(chat, text) == "|" + text + "|");
}

// The call kShoes, tag by tag. Odd items are tags, and even ones the text before each.
struct TaggedCall {
    const char* model_type;
    CallFormat calls;
    std::vector<std::string> items;
};

const TaggedCall kTaggedCalls[] = {
    {"glm_moe_dsa",
     CallFormat::glm,
     {"",          "<tool_call>",  "find", "<arg_key>",   "text",  "</arg_key>", "", "<arg_value>",
      "red shoes", "</arg_value>", "",     "<arg_key>",   "limit", "</arg_key>", "", "<arg_value>",
      "5",         "</arg_value>", "",     "</tool_call>"}},
    {"deepseek_v4",
     CallFormat::deepseek_v4,
     {"\n\n", "<｜DSML｜tool_calls>", "\n", "<｜DSML｜invoke name=\"find\">", "\n",
      "<｜DSML｜parameter name=\"text\" string=\"true\">", "red shoes", "</｜DSML｜parameter>", "\n",
      "<｜DSML｜parameter name=\"limit\" string=\"false\">", "5", "</｜DSML｜parameter>", "\n",
      "</｜DSML｜invoke>", "\n", "</｜DSML｜tool_calls>"}},
    {"deepseek_v41",
     CallFormat::deepseek_v41,
     {"\n\n", "<｜DSML｜ calls>", "\n", "<｜DSML｜ invoke name=\"find\">", "\n",
      "<｜DSML｜ parameter name=\"text\" string=\"true\">", "red shoes", "</｜DSML｜ parameter>", "\n",
      "<｜DSML｜ parameter name=\"limit\" string=\"false\">", "5", "</｜DSML｜ parameter>", "\n",
      "</｜DSML｜ invoke>", "\n", "</｜DSML｜ calls>"}},
    {"hy_v4", CallFormat::hy4, {"",     "<tool_calls:opensource>", "",          "<tool_call:opensource>",
                                "find", "<arg_key:opensource>",    "text",      "</arg_key:opensource>",
                                "",     "<arg_value:opensource>",  "red shoes", "</arg_value:opensource>",
                                "",     "<arg_key:opensource>",    "limit",     "</arg_key:opensource>",
                                "",     "<arg_value:opensource>",  "5",         "</arg_value:opensource>",
                                "",     "</tool_call:opensource>", "",          "</tool_calls:opensource>"}},
    {"kimi_k3", CallFormat::kimi_k3, {"",          "<|close|>response<|sep|>",
                                      "",          "<|open|>tools<|sep|>",
                                      "",          "<|open|>call tool=\"find\" index=\"1\"<|sep|>",
                                      "",          "<|open|>argument key=\"text\" type=\"string\"<|sep|>",
                                      "red shoes", "<|close|>argument<|sep|>",
                                      "",          "<|open|>argument key=\"limit\" type=\"number\"<|sep|>",
                                      "5",         "<|close|>argument<|sep|>",
                                      "",          "<|close|>call<|sep|>",
                                      "",          "<|close|>tools<|sep|>",
                                      "",          "<|close|>message<|sep|>"}},
    {"llama",
     CallFormat::qwen_xml,
     {"", "<tool_call>", "\n", "<function=find>", "\n", "<parameter=text>\n", "red shoes", "\n</parameter>",
      "\n", "<parameter=limit>\n", "5", "\n</parameter>", "\n", "</function>", "\n", "</tool_call>"}},
    {"llama",
     CallFormat::hermes,
     {"", "<tool_call>", "\n{\"name\": \"find\", \"arguments\": {\"text\": \"", "", "red shoes", "",
      "\", \"limit\": 5}}\n", "</tool_call>"}}};

std::string joined(const std::vector<std::string>& items) {
    std::string text;
    for (const std::string& item : items) text += item;
    return text;
}

void for_each_call(const std::function<void(const Chat&, const std::vector<std::string>&)>& test) {
    for (const TaggedCall& call : kTaggedCalls) {
        Chat chat(call.model_type);
        if (chat.format.calls != call.calls) use_calls(chat, call.calls);
        CAPTURE(int(call.calls));
        test(chat, call.items);
    }
}

std::string with_value(std::vector<std::string> items, const std::string& value) {
    *std::ranges::find(items, "red shoes") = value;
    return joined(items);
}

TEST_CASE("a call that lacks a tag is repaired, unless that tag held a name") {
    for_each_call([](const Chat& chat, const std::vector<std::string>& items) {
        CHECK(parsed(chat, joined(items)) == "||" + kShoes);
        for (size_t i = 1; i < items.size(); i += 2) {
            std::vector<std::string> fewer = items;
            fewer[i].clear();
            const std::string text = joined(fewer), reply = parsed(chat, text);
            CAPTURE(text);
            if (holds(items[i], "="))
                CHECK((reply.ends_with('|') && holds(reply, "red shoes") && holds(reply, "5")));
            else
                CHECK(reply.ends_with("|" + kShoes));
        }
    });
}

TEST_CASE("a call that lacks any two tags is the same call or text") {
    for_each_call([](const Chat& chat, const std::vector<std::string>& items) {
        for (size_t i = 1; i < items.size(); i += 2) {
            for (size_t j = i + 2; j < items.size(); j += 2) {
                std::vector<std::string> fewer = items;
                fewer[i] = fewer[j] = "";
                const std::string text = joined(fewer), reply = parsed(chat, text);
                CAPTURE(text);
                CAPTURE(reply);
                // Nothing is left to show where one value ends and the next begins.
                const bool is_fused = j == i + 2 && items[i - 1] == "red shoes" && holds(items[j], "limit");
                CHECK((reply.ends_with("|" + kShoes) || (reply.ends_with('|') && holds(reply, "red shoes")) ||
                       is_fused));
            }
        }
    });
}

TEST_CASE("a call that lacks any one control token is the same call or text") {
    for_each_call([](const Chat& chat, const std::vector<std::string>& items) {
        const Ids ids = spell(chat, joined(items));
        for (size_t i = 0; i < ids.size(); i++) {
            if (!is_control(chat.tokenizer, ids[i])) continue;
            Ids fewer = ids;
            fewer.erase(fewer.begin() + int64_t(i));
            const Message reply = reply_message(parse_parts(chat, {}, kFind, fewer, Ending::stopped));
            CAPTURE(i);
            if (reply.tool_calls.empty()) CHECK(holds(reply.content[0], "red shoes"));
            for (const ToolCall& call : reply.tool_calls) CHECK(call.name + call.arguments == kShoes);
        }
    });
}

TEST_CASE("an argument or an answer may mention any tag") {
    for_each_call([](const Chat& chat, const std::vector<std::string>& items) {
        std::vector<std::string> mentions = {"<think>", "</think>", "<|im_start|>"};
        if (chat.format.calls != CallFormat::hermes) mentions.push_back(with_value(items, "quoted"));
        for (size_t i = 1; i < items.size(); i += 2)
            if (!holds(items[i], "=")) mentions.push_back(items[i]);
        for (const std::string& mention : mentions) {
            const std::string sentence = "ends at " + mention + " here";
            CAPTURE(sentence);
            if (!holds(sentence, "\n") || chat.format.calls != CallFormat::hermes)
                CHECK(parsed(chat, with_value(items, sentence)) ==
                      "||find{\"text\": " + dump_json(sentence) + ", \"limit\": 5}");
            if (!holds(mention, "\n"))
                CHECK(parsed(chat, with_value(items, mention)) ==
                      "||find{\"text\": " + dump_json(mention) + ", \"limit\": 5}");
            if (holds(mention, "quoted")) continue;
            CHECK(parsed(chat, sentence, "") == "|" + sentence + "|");
            check_is_text(chat, sentence);
        }
    });
}

TEST_CASE("a call of a tool that was not offered is text, and so is a call that it quotes") {
    for_each_call([](const Chat& chat, const std::vector<std::string>& items) {
        for (const std::string& value : {std::string("x"), joined(items)}) {
            if (chat.format.calls == CallFormat::hermes && value != "x") continue;
            std::string text = with_value(items, value);
            const std::string reply = parsed(chat, text.replace(text.find("find"), 4, "finds"));
            CHECK_MESSAGE((reply.ends_with('|') && holds(reply, "finds")), reply);
        }
    });
}

TEST_CASE("arguments come as they are written, and a call that a limit cuts comes back as text") {
    for_each_call([](const Chat& chat, const std::vector<std::string>& items) {
        const std::string whole = joined(items), start = whole.substr(0, whole.find(" shoes"));
        const Message so_far = reply_message(parse_parts(chat, {}, kFind, spell(chat, start), Ending::open));
        CHECK(so_far.tool_calls.at(0).arguments == R"({"text": "red)");
        const std::string cut = parsed(chat, start, kFind, {}, Ending::cut);
        CHECK((cut.ends_with("red|") && holds(cut, "find")));
    });
}

TEST_CASE("however tags and words are shuffled, each word comes out once") {
    std::mt19937 random(5);
    for_each_call([&](const Chat& chat, const std::vector<std::string>& items) {
        for (int round = 0; round < 300; round++) {
            std::string text;
            int words = 0;
            size_t i = 0;
            for (size_t steps = random() % 50; steps > 0; steps--) {
                i = random() % 8 == 0 ? random() % items.size() : i + 1;
                const std::string& item = items[i % items.size()];
                text += item == "red shoes" || random() % 20 == 0 ? strf("(%d)", words++) : item;
            }
            const std::string reply = parsed(chat, text, kFind, ReplyStart(round % 3), Ending(1 + round % 2));
            CAPTURE(text);
            CAPTURE(reply);
            for (int number = 0; number < words; number++) {
                const std::string word = strf("(%d)", number);
                REQUIRE((holds(reply, word) && reply.find(word) == reply.rfind(word)));
            }
        }
    });
}

TEST_CASE("GLM's untidy calls") {
    const Chat glm("glm_moe_dsa");
    const std::string text = "<arg_key>text</arg_key><arg_value>a</arg_value>";
    CHECK(
        parsed(glm, "<tool_call>find\n<arg_key> text </arg_key>\n<arg_value>a</arg_value>\n</tool_call>\n") ==
        R"(||find{"text": "a"})");
    CHECK(parsed(glm, "<tool_call>findtext</arg_key><arg_value>a</arg_value></tool_call>") ==
          R"(||find{"text": "a"})");
    CHECK(parsed(glm, "<tool_call>find<arg_key>text</arg_key>a b</arg_value></tool_call>") ==
          R"(||find{"text": "a b"})");
    CHECK(parsed(glm, R"(<tool_call>find {"limit": "5"}</tool_call>)") == R"(||find{"limit": 5})");
    CHECK(parsed(glm, R"(<tool_call>{"name": "find", "arguments": {"limit": 5}}</tool_call>)") ==
          R"(||find{"limit": 5})");
    CHECK(parsed(glm, "So.<tool_call>find" + text + "</tool_call> Then.<tool_call>find_all</tool_call>") ==
          R"(|So. Then.|find{"text": "a"}find_all{})");
    CHECK(parsed(glm, "<tool_call>find" + text + "<tool_call>find_all</tool_call>") ==
          R"(||find{"text": "a"}find_all{})");
    CHECK(parsed(glm, "<tool_call>nope</tool_call><tool_call>find_all</tool_call>") ==
          "|<tool_call>nope</tool_call>|find_all{}");
    for (const std::string& unclear :
         {joined({"<tool_call>find", text, text, "</tool_call>"}),
          "<tool_call>find" + text + "b<arg_key>limit</arg_key>5</tool_call>",
          "<tool_call>find" + text + "<arg_key>limit</arg_key></tool_call>",
          std::string("It says <tool_call>find"),
          std::string("<tool_call>find_some</arg_key><arg_value>a</arg_value></tool_call>"),
          std::string("<tool_call>find_all<arg_key>of</arg_key><arg_value>[1, 2</arg_value></tool_call>")})
        check_is_text(glm, unclear);
}

TEST_CASE("DeepSeek's and Kimi K3's untidy calls") {
    const Chat v4("deepseek_v4"), kimi("kimi_k3");
    const auto invoked = [&](const std::string& body) {
        return parsed(v4, "a\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"find\">\n" + body +
                              "\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>");
    };
    CHECK(invoked(R"({"text": "red shoes", "limit": 5})") == "|a|" + kShoes);
    CHECK(invoked("<｜DSML｜parameter name=\"limit\">5</｜DSML｜parameter>") == R"(|a|find{"limit": 5})");
    CHECK(invoked("<｜DSML｜parameter string='true' name='limit'>5</parameter>") == R"(|a|find{"limit": 5})");
    CHECK(invoked("<｜DSML｜parameter name=\"text\" string=\"false\">5</｜DSML｜parameter>") ==
          R"(|a|find{"text": "5"})");
    CHECK(
        invoked("<｜DSML｜parameter name=\"text\"></parameter></invoke></tool_calls>.</｜DSML｜parameter>") ==
        R"(|a|find{"text": "</parameter></invoke></tool_calls>."})");
    CHECK(invoked("") == "|a|find{}");
    CHECK(invoked("red shoes").ends_with("red shoes\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>|"));
    check_is_text(v4, "1 < 2\n\n<b>\n\n<");
    CHECK(parsed(kimi,
                 "<|open|>call tool=\"find\"<|sep|><|open|>json type=\"object\"<|sep|>{\"limit\": 5}"
                 "<|close|>json<|sep|><|close|>call<|sep|>") == R"(||find{"limit": 5})");
}

TEST_CASE("calls in JSON") {
    Chat chat("llama");
    const std::string call = R"({"name": "find", "arguments": {"text": "red shoes", "limit": 5}})";
    for (const bool has_tokens : {false, true}) {
        if (has_tokens) use_calls(chat, CallFormat::hermes);
        const auto tagged = [&](const std::string& body) {
            return parsed(chat, "<tool_call>" + body + "</tool_call>");
        };
        CHECK(tagged(joined({"[", call, ", ", call, "]"})) == joined({"||", kShoes, kShoes}));
        CHECK(tagged(call.substr(0, call.size() - 1)) == "||" + kShoes);
        CHECK(tagged(R"({"arguments": "{\"text\": \"red shoes\", \"limit\": \"5\"}", "name": "find"})") ==
              "||" + kShoes);
        CHECK(tagged("{\"name\": \"find\", \"parameters\": {\"text\": \"a\nb\",}}") ==
              R"(||find{"text": "a\nb"})");
        for (const char* body :
             {R"({"name": "find", "text": "a"})", R"({"name": "find", "arguments": {"text": a}})",
              R"({"name": "find", "arguments": {"text": "a"}, "limit": 5})", "{}", " tags "})
            check_is_text(chat, strf("<tool_call>%s</tool_call>", body));
        check_is_text(chat, call);
    }
    use_calls(chat, CallFormat::granite);
    CHECK(parsed(chat, "So.<|tool_call|>[" + call + "," + call + "]") == "|So.|" + kShoes + kShoes);
    use_calls(chat, CallFormat::llama3);
    CHECK(parsed(
              chat,
              R"({"type": "function", "name": "find", "parameters": {"text": "red shoes", "limit": "5"}})") ==
          "||" + kShoes);
    for (const std::string& answer :
         {"Write " + call, std::string(R"({"name": "Rex"})"), std::string(R"({"name": "find"})")})
        check_is_text(chat, answer);
}

TEST_CASE("a type comes from wherever the schema states it") {
    const Chat glm("glm_moe_dsa");
    const auto typed = [&](const char* schema, const char* value) {
        const std::string call =
            strf("<tool_call>f<arg_key>k</arg_key><arg_value>%s</arg_value></tool_call>", value);
        const std::string reply = parsed(glm, call, "[" + tool("f", schema) + "]");
        return reply.substr(9, reply.size() - 10);
    };
    for (const char* schema :
         {R"({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"k": {"type": "string"}}}}})",
          R"({"oneOf": [{"properties": {"j": {}}}, {"properties": {"k": {"type": "string"}}}]})",
          R"({"allOf": [{"properties": {"k": {}}}, {"properties": {"k": {"type": "STRING"}}}]})",
          R"({"properties": {"k": {"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}}})",
          R"({"properties": {"k": {"anyOf": [{"$ref": "#/definitions/s"}, {"type": "null"}]}},
              "definitions": {"s": {"type": "string"}}})",
          R"({"properties": {"k": {"enum": ["12", 7]}}})", R"({"properties": {"k": {"const": "12"}}})",
          R"({"if": {}, "then": {"properties": {"k": {"type": "string"}}}})",
          R"({"additionalProperties": {"type": "string"}})",
          R"({"patternProperties": {"^k": {"type": "string"}}})"})
        CHECK_MESSAGE(typed(schema, "12") == "\"12\"", schema);
    CHECK(typed(R"({"properties": {"k": {"anyOf": [{"$ref": "#/properties/k"}, {"$ref": "#"}]}}})", "12") ==
          "12");
    CHECK(typed(R"({"properties": {"k": {"type": ["integer", "string"]}}})", "1.50") == "\"1.50\"");
    CHECK(typed(R"({"properties": {"k": {"type": ["string", "null"]}}})", "null") == "null");
    CHECK(typed(R"({"properties": {"k": {"type": "boolean"}}})", "True") == "true");
    CHECK(typed(R"({"properties": {"k": {"type": "integer"}}})", "five") == "\"five\"");
    CHECK(typed("{}", "[1, 2") == "\"[1, 2\"");
}

TEST_CASE("a call counts within reasoning only if the reply ends with it") {
    for_each_call([](const Chat& chat, const std::vector<std::string>& items) {
        const bool is_kimi = chat.format.calls == CallFormat::kimi_k3;
        if (!is_kimi && find_control(chat.tokenizer, "</think>") == kNoToken) return;
        const std::string close(is_kimi ? "<|close|>think<|sep|><|open|>response<|sep|>"
                                        : control_text(chat.tokenizer, "</think>"));
        const std::string call = joined({items.begin() + 2 * is_kimi, items.end() - 2 * is_kimi});
        const auto thought = [&](const std::string& text) {
            return parsed(chat, text, kFind, ReplyStart::reasoning);
        };
        CHECK(thought("Hm." + call) == "Hm.||" + kShoes);
        CHECK(thought("Hm." + call + close) == "Hm.||" + kShoes);
        CHECK(thought("Like " + call + ", no." + close + "No.") == "Like " + call + ", no.|No.|");
    });
}

TEST_CASE("the tags around reasoning and content are dropped, and no other text") {
    const Chat kimi("kimi_k3"), glm("glm_moe_dsa");
    const std::string answer = "\n想\n<|close|>think<|sep|><|open|>response<|sep|> 🌊\n";
    const std::string end = "<|close|>response<|sep|><|close|>message<|sep|>";
    CHECK(parsed(kimi, answer + end, "", ReplyStart::reasoning) == "\n想\n| 🌊\n|");
    CHECK(parsed(kimi, answer + "<|close|>resp", "", ReplyStart::reasoning, Ending::cut) == "\n想\n| 🌊\n|");
    CHECK(parsed(glm, "\na<think>\n</think>\nb</think>", "", ReplyStart::reasoning) ==
          "\na<think>\n|\nb</think>|");
    Chat qwen("llama");
    REQUIRE_OK(use_template(qwen, kQwen3));
    CHECK(parsed(qwen, "<think>\na\n\nb\n</think>\n\nc\n\nd\n", "", ReplyStart::undecided) ==
          "a\n\nb|c\n\nd\n|");
    CHECK(parsed(qwen, "\nUse <think> so.", "", ReplyStart::undecided) == "|\nUse <think> so.|");
    CHECK(parsed(qwen, "\na\n</think>\n\nb", "", ReplyStart::reasoning) == "a|b|");
}

TEST_CASE("parts are whole characters, whatever the model generates") {
    const Chat chat("kimi_k3");
    CHECK(parsed(chat, "a\xE4\xB8z\x80\xF0\x9F") == "|a\uFFFDz\uFFFD\uFFFD|");
    CHECK(parsed(chat, "\xE4<|close|>think<|sep|>\xB8\xAD", "", ReplyStart::reasoning) ==
          "\uFFFD|\uFFFD\uFFFD|");
    std::mt19937 random(4);
    for (int round = 0; round < 100; round++) {
        Ids ids;
        for (int i = 0; i < 50; i++) ids.push_back(int32_t(random() % (i % 2 ? 256 : 1100)) - 1);
        CHECK(!parse_parts(chat, ReplyStart(round % 2), kFind, ids, Ending::cut).empty());
    }
}

TEST_CASE("a later prompt has earlier answers in their own tokens, after a restart too") {
    const Chat chat("deepseek_v4");
    AnswerTokens store = {.path = chat.folder.path + "/answers/tokens"};
    ChatRequest request = {.thinking = false};
    Ids said;
    const auto next_prompt = [&](AnswerTokens& from) {
        Prompt prompt;
        REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &prompt));
        const int64_t tail = std::ssize(prompt.ids) - prompt.turns_end;
        recall_answers(from, chat.tokenizer, prompt);
        CHECK(std::ssize(prompt.ids) - prompt.turns_end == tail);
        return prompt.ids;
    };
    const auto begins_with_said = [&](const Ids& ids) {
        return std::ranges::mismatch(said, ids).in1 == said.end();
    };
    for (const char* text : {"a b c", "d e f", "g h i"}) {
        request.messages.push_back({"user", {"Go on"}});
        const Ids prompt = next_prompt(store), answer = spell(chat, text);
        CHECK(begins_with_said(prompt));
        remember_answer(store, chat.tokenizer, prompt, answer);
        said = prompt;
        said.insert(said.end(), answer.begin(), answer.end());
        request.messages.push_back({"assistant", {text}});
    }
    request.messages.push_back({"user", {"Go on"}});
    REQUIRE_OK(answer_tokens_save(store));
    std::string bytes;
    REQUIRE_OK(read_file(store.path, &bytes));
    CHECK(!holds(bytes, {"a\0\0\0 \0\0\0", 8}));
    for (const bool is_damaged : {false, true}) {
        for (size_t at = 24; is_damaged && at < bytes.size(); at += 7) bytes[at] ^= 1;
        REQUIRE_OK(write_file(store.path, bytes));
        AnswerTokens restarted = {.path = store.path};
        answer_tokens_load(restarted);
        CHECK(begins_with_said(next_prompt(restarted)) != is_damaged);
    }
    request.messages[1].content = {"a b d"};
    AnswerTokens empty;
    CHECK(next_prompt(store) == next_prompt(empty));
}

}  // namespace
}  // namespace spillway::chat_tests
