// Tool calls and grammars. A format's renderer says how a model writes a reply, so it is the oracle here.
#include <nlohmann/json.hpp>

#include <random>

#include "base/os.h"
#include "text/grammar.h"
#include "text/reasoning_budget.h"
#include "text/reply_grammar.h"
#include "text/reply_support.h"
#include "text/stops.h"

namespace spillway::chat_tests {
namespace {

const std::string kTools = R"([
    {"type": "function", "function": {"name": "edit", "parameters": {"type": "object",
        "$defs": {"line": {"type": "integer", "minimum": 0, "maximum": 99}},
        "properties": {"text": {"type": "string", "maxLength": 60}, "line": {"$ref": "#/$defs/line"},
                       "mode": {"enum": ["add", "12", 7]}, "tag": {"type": "string", "pattern": "^[a-z/]{2}$"},
                       "spans": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2},
                       "force": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}},
        "required": ["text", "line"], "additionalProperties": false}}},
    {"type": "function", "function": {"name": "wait"}}])";

void for_each_format(const std::function<void(const Chat&)>& test) {
    for (const std::string type : {"kimi_k3", "glm_moe_dsa", "deepseek_v32", "deepseek_v4", "deepseek_v41",
                                   "qwen4_exp", "hy_v4", "llama"}) {
        CAPTURE(type);
        test(Chat(type.c_str()));
    }
    for (const std::string& source : {kQwen3, kQwen3Thinking}) {
        Chat chat("llama");
        REQUIRE_OK(use_template(chat, source));
        test(chat);
    }
}

ChatRequest question() { return {.messages = {{.role = "user", .content = {"Go"}}}, .tools = kTools}; }

// The tokens that a model would generate for `answer`, up to its stop token.
Ids generated(const Chat& chat, const Message& answer) {
    ChatRequest request = question();
    const Prompt before = prompt_of(chat, request);
    request.messages.push_back(answer);
    request.generation_prompt = false;
    const Prompt after = prompt_of(chat, request);
    REQUIRE(std::equal(before.ids.begin(), before.ids.end(), after.ids.begin()));
    const auto start = after.ids.begin() + std::ssize(before.ids);
    return {start,
            std::find_if(start, after.ids.end(), [&](int32_t id) { return is_stop(chat.format, id); })};
}

Message parse_ids(const Chat& chat, ReplyStart start, std::span<const int32_t> ids,
                  Ending ending = Ending::stopped) {
    return reply_message(parse_parts(chat, start, kTools, ids, ending));
}

Message random_answer(const Chat& chat, std::mt19937& random) {
    const char* texts[] = {"12", "true", "{\"a\": 1}", "\"q\"", " a\n\tb \\ \n", "", "<b>é</b> &amp; \">",
                           "想🌊"};
    const auto pick = [&](const auto& list) { return list[random() % std::size(list)]; };
    Message answer = {.role = "assistant",
                      .content = {pick(std::array{"", "On it: a b.", "1 < 2 é"})},
                      .reasoning = chat.format.can_think ? "Hm, 想." : ""};
    for (size_t calls = 1 + random() % 2; calls > 0; calls--) {
        Json arguments = {{"text", pick(texts)}, {"line", random() % 100}};
        if (random() % 2) arguments["mode"] = pick(std::array{Json("add"), Json(7)});
        if (random() % 2) arguments["spans"] = {1, 20};
        if (random() % 2) arguments["force"] = pick(std::array{Json(true), Json()});
        answer.tool_calls.push_back(random() % 4 ? ToolCall{"", "edit", arguments.dump()}
                                                 : ToolCall{"", "wait", "{}"});
    }
    return answer;
}

bool same_call(const ToolCall& a, const ToolCall& b) {
    return a.name == b.name && Json::parse(a.arguments) == Json::parse(b.arguments);
}

std::string text_of(const Chat& chat, std::span<const int32_t> ids) {
    std::string bytes;
    for (const int32_t id : ids) bytes += token_bytes(chat.tokenizer, id);
    return take_characters(&bytes, true);
}

TEST_CASE("every format's calls keep their types, and wherever the reply is cut a call is whole or text") {
    std::mt19937 random(8);
    for_each_format([&](const Chat& chat) {
        const ReplyStart start = prompt_of(chat, question()).reply_start;
        for (int round = 0; round < 4; round++) {
            const Message answer = random_answer(chat, random);
            const Ids ids = generated(chat, answer);
            const Message whole = parse_ids(chat, start, ids);
            REQUIRE(whole.reasoning == answer.reasoning);
            REQUIRE(whole.content == answer.content);
            REQUIRE(std::ranges::equal(whole.tool_calls, answer.tool_calls, same_call));
            for (size_t end = 0; end < ids.size(); end += 1 + random() % 5) {
                const std::span<const int32_t> head = std::span(ids).first(end);
                const Message cut = parse_ids(chat, start, head, Ending::cut);
                const std::string written = text_of(chat, head);
                CAPTURE(written);
                REQUIRE(cut.tool_calls.size() <= whole.tool_calls.size());
                REQUIRE(std::equal(cut.tool_calls.begin(), cut.tool_calls.end(), whole.tool_calls.begin(),
                                   same_call));
                if (cut.tool_calls.empty() && holds(written, "edit"))
                    REQUIRE(cut.content[0].ends_with(written.substr(written.find("edit"))));
            }
        }
    });
}

TEST_CASE("whatever a model garbles, a call that comes out is of a tool that was offered") {
    std::mt19937 random(9);
    for_each_format([&](const Chat& chat) {
        const ReplyStart start = prompt_of(chat, question()).reply_start;
        const Ids ids = generated(chat, random_answer(chat, random));
        for (int round = 0; round < 60; round++) {
            Ids garbled = ids;
            for (int i = 0; i < 2; i++)
                garbled[random() % ids.size()] =
                    random() % 2 ? ids[random() % ids.size()] : int32_t(random() % 1010);
            const Message reply = parse_ids(chat, start, garbled);
            REQUIRE((!reply.tool_calls.empty() || !reply.content[0].empty() || !reply.reasoning.empty()));
            for (const ToolCall& call : reply.tool_calls)
                REQUIRE((call.name == "edit" || call.name == "wait"));
        }
    });
}

TEST_CASE(
    "a later prompt shares the ends of the system prompt and of the turns, though reasoning is dropped") {
    for_each_format([](const Chat& chat) {
        ChatRequest request = question();
        const Prompt first = prompt_of(chat, request);
        request.messages.push_back({.role = "assistant", .content = {"Done."}});
        request.messages.push_back({.role = "user", .content = {"More"}});
        const Prompt later = prompt_of(chat, request);
        request.messages[0].content = {"Stop"};
        const Prompt other = prompt_of(chat, request);
        const int64_t shared = first.turns_end > 0 ? first.turns_end : std::ssize(first.ids);
        REQUIRE((300 < first.system_end && first.system_end < shared));
        CHECK(std::equal(first.ids.begin(), first.ids.begin() + shared, later.ids.begin()));
        CHECK(std::equal(first.ids.begin(), first.ids.begin() + first.system_end, other.ids.begin()));
    });
}

TEST_CASE("a stop string ends the text at the same place however that is split") {
    const std::string text = "aab abab abc!";
    for (size_t size = 1; size <= text.size(); size++) {
        StopFilter stopped = {{"b abc!", "abc"}}, passed = {{"abd", "!?"}};
        std::string before, all;
        for (size_t at = 0; at < text.size(); at += size) {
            before += stop_filter(stopped, text.substr(at, size), false);
            all += stop_filter(passed, text.substr(at, size), false);
        }
        CHECK((before == "aab abab " && stopped.found == "abc"));
        CHECK(all + stop_filter(passed, "", true) == text);
    }
}

// ---- Grammars, after `make grammar`

const bool kNoLibrary = !path_exists(executable_folder() + "/libllguidance.so");

struct Constrained {
    const Chat& chat;
    const Prompt prompt = prompt_of(chat, question());
    Grammars grammars;
    Matcher matcher;
    std::string tools_json;

    explicit Constrained(const Chat& speaking) : chat(speaking) {
        REQUIRE_OK(grammars_open(chat.tokenizer, chat.format.stop_ids, &grammars));
    }

    Status start(const ChatRequest& request) {
        std::vector<Tool> tools;
        std::string lark;
        tools_json = request.tools;
        TRY(callable_tools(request, &tools));
        TRY(reply_grammar(grammars, {chat.format, chat.tokenizer, request, prompt, tools}, &lark));
        return matcher_open(grammars, lark, &matcher);
    }

    Ids allowed(std::span<const int32_t> drafts = {}) {
        std::vector<uint32_t> mask(grammars.mask_words);
        REQUIRE_OK(matcher_fill(matcher, drafts, mask));
        Ids ids;
        for (int32_t id = 0; id < token_count(chat.tokenizer); id++)
            if (mask[id / 32] >> (id % 32) & 1) ids.push_back(id);
        return ids;
    }

    bool takes(const Ids& reply) {
        for (const int32_t id : reply)
            if (!std::ranges::binary_search(allowed(), id) || !matcher_accept(matcher, id).ok()) return false;
        return std::ranges::binary_search(allowed(), chat.format.stop_ids[0]);
    }

    // In some formats only a certain text ends a string.
    int32_t next_of_closing_tag(const Ids& reply) const {
        const std::string_view tag = chat.format.calls == CallFormat::qwen_xml ? "\n</parameter>\n" : "</";
        return tag[overlap_bytes(text_of(chat, reply), tag.substr(0, tag.size() - 1))];
    }

    // A model that knows nothing, but likes control tokens and quotes, which end free text.
    Message babble(std::mt19937& random) {
        for (Ids reply; true;) {
            const Ids ids = allowed();
            REQUIRE((!ids.empty() && reply.size() < 5000));
            int32_t id = ids[random() % ids.size()];
            for (const int32_t liked : ids)
                if ((is_control(chat.tokenizer, liked) || liked == '"') && random() % 3 == 0) id = liked;
            const bool is_rambling = ids.size() > 100 && reply.size() > 150 && id != '"';
            if (is_rambling && !is_control(chat.tokenizer, id)) id = next_of_closing_tag(reply);
            if (!std::ranges::binary_search(ids, id)) continue;
            if (is_stop(chat.format, id))
                return reply_message(
                    parse_parts(chat, prompt.reply_start, tools_json, reply, Ending::stopped));
            const Ids after_draft = allowed({&id, 1});
            REQUIRE_OK(matcher_accept(matcher, id));
            REQUIRE(after_draft == allowed());
            reply.push_back(id);
        }
    }
};

TEST_CASE("a grammar allows the calls that the format would write" * doctest::skip(kNoLibrary)) {
    std::mt19937 random(10);
    for_each_format([&](const Chat& chat) {
        Constrained model(chat);
        ChatRequest required = question(), strict = question();
        required.tool_choice = ToolChoice::required;
        strict.tools.insert(strict.tools.find("\"name\""), "\"strict\": true, ");
        for (int round = 0; round < 4; round++) {
            Message answer = random_answer(chat, random);
            REQUIRE_OK(model.start(strict));
            CHECK(model.takes(generated(chat, answer)));
            answer.content.clear();
            REQUIRE_OK(model.start(required));
            CHECK(model.takes(generated(chat, answer)));
        }
        const Message prose = {.role = "assistant", .content = {"No."}, .reasoning = "Hm."};
        Message wrong = prose;
        wrong.tool_calls = {{"", "edit", R"({"text": "a", "line": 100})"}};
        CHECK((model.start(strict).ok() && model.takes(generated(chat, prose))));
        CHECK((model.start(strict).ok() && !model.takes(generated(chat, wrong))));
        CHECK((model.start(required).ok() && !model.takes(generated(chat, prose))));
        wrong.tool_calls = {{"", "wait", R"({"why": "a < b", "seconds": 2})"}};
        CHECK((model.start(strict).ok() && model.takes(generated(chat, wrong))));
    });
}

// Also the formats for which the tests have no renderer.
void for_each_syntax(const std::function<void(const Chat&)>& test) {
    for_each_format(test);
    for (const CallFormat calls : {CallFormat::llama3, CallFormat::granite}) {
        CAPTURE(int(calls));
        Chat chat("llama");
        use_calls(chat, calls);
        test(chat);
    }
}

TEST_CASE("only a strict tool promises its schema" * doctest::skip(kNoLibrary)) {
    std::mt19937 random(12);
    const std::string send =
        R"json({"function": {"name": "send", "parameters": {"required": ["n"], "properties": {
        "to": {"type": "string", "pattern": "^(?!a)"}, "n": {"type": "boolean"}}}}})json";
    for_each_syntax([&](const Chat& chat) {
        Constrained model(chat);
        ChatRequest request = {.tools = "[" + send + R"(, {"function": {"name": "wait", "strict": true}}])"};
        CHECK(model.start(request).ok());
        request.tool_choice = ToolChoice::required;
        request.required_tool = "send";
        REQUIRE_OK(model.start(request));
        CHECK(Json::parse(model.babble(random).tool_calls.at(0).arguments).at("n").is_boolean());
        request.tools.insert(request.tools.find("\"name\""), "\"strict\": true, ");
        CHECK_FAILS(model.start(request), "the strict tool send");
    });
}

TEST_CASE("whatever a model says within a grammar fits the schema" * doctest::skip(kNoLibrary)) {
    std::mt19937 random(11);
    for_each_syntax([&](const Chat& chat) {
        Constrained model(chat);
        ChatRequest call = question(), json = question();
        call.tool_choice = ToolChoice::required;
        call.required_tool = "edit";
        json.tool_choice = ToolChoice::none;
        json.response_format = ResponseFormat::json_schema;
        json.response_schema =
            R"({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2})";
        for (int round = 0; round < 3; round++) {
            REQUIRE_OK(model.start(call));
            const Message reply = model.babble(random);
            REQUIRE((reply.content[0].empty() && !reply.tool_calls.empty() &&
                     reply.tool_calls[0].name == "edit"));
            const Json arguments = Json::parse(reply.tool_calls[0].arguments);
            CHECK((arguments.at("text").is_string() && arguments.at("line").get<int>() < 100));
            CHECK((arguments.value("tag", "ab").size() == 2 &&
                   arguments.value("spans", Json::array()).is_array()));
            REQUIRE_OK(model.start(json));
            CHECK(Json::parse(model.babble(random).content[0]).at(1).is_boolean());
        }
    });
}

TEST_CASE("reasoning ends at its budget, between characters, as drafts foresee and a grammar allows") {
    for_each_format([](const Chat& chat) {
        if (!chat.format.can_think) return;
        ChatRequest request = question();
        request.response_format = ResponseFormat::json_object;
        const Ids wanted = generated(chat, {.role = "assistant", .reasoning = "ab想cd, and on and on."});
        for (int64_t tokens = 1; tokens < 10; tokens++) {
            ReasoningBudget start;
            REQUIRE_OK(budget_open(chat.format, chat.tokenizer, tokens, &start));
            const ReplyParser fresh = reply_begin(chat.format, chat.tokenizer, prompt_of(chat, question()));
            ReasoningBudget budget = start;
            ReplyParser parser = fresh;
            Ids reply;
            std::string reasoning;
            while (reply.size() < start.ending.size() ||
                   !std::equal(start.ending.rbegin(), start.ending.rend(), reply.rbegin())) {
                const int32_t demanded = budget_demand(budget, parser);
                REQUIRE(demanded == budget_demand(start, fresh, reply));
                reply.push_back(demanded == kNoToken ? wanted.at(reply.size()) : demanded);
                budget_spend(budget, parser, reply.back());
                reasoning += reply_message(reply_feed(parser, reply.back())).reasoning;
            }
            CHECK((!parser.in_reasoning && budget_demand(budget, parser) == kNoToken));
            CHECK((std::string("ab想cd, and on and on.").starts_with(reasoning) && budget.tokens_left <= 0 &&
                   budget.tokens_left >= -2));
            if (kNoLibrary) continue;
            REQUIRE_OK(encode(chat.tokenizer, chat.format.pads_think ? "\n\n{}" : "{}", &reply));
            Constrained model(chat);
            REQUIRE_OK(model.start(request));
            for (const int32_t id : reply) REQUIRE_OK(matcher_accept(model.matcher, id));
        }
    });
}

TEST_CASE("a schema that cannot be enforced, or not within bounds, is refused" * doctest::skip(kNoLibrary)) {
    const Chat chat("glm_moe_dsa");
    Constrained model(chat);
    ChatRequest request = {.response_format = ResponseFormat::json_schema};
    request.response_schema = R"({"type": "array", "uniqueItems": true})";
    CHECK_FAILS(model.start(request), "uniqueItems");
    request.response_schema = R"({"$ref": "#/nowhere"})";
    CHECK_FAILS(model.start(request), "nowhere");

    request = {.tools = R"([{"function": {"name": "f", "strict": true, "parameters": {"properties": {
                    "a": {"anyOf": [{"$ref": "#/properties/a"}, {"$ref": "#/properties/a"}]}}}}}])",
               .tool_choice = ToolChoice::required};
    CHECK_FAILS(model.start(request), "branches");
    Json wide = {{"$defs", {{"long", {{"description", std::string(20000, 'x')}}}}}};
    for (int i = 0; i < 1000; i++) wide["properties"][std::to_string(i)]["items"]["$ref"] = "#/$defs/long";
    request.tools = R"([{"function": {"name": "f", "strict": true, "parameters": )" + wide.dump() + "}}]";
    CHECK_FAILS(model.start(request), "too large");
    request.required_tool = "g";
    CHECK_FAILS(model.start(request), "tool_choice");
}

}  // namespace
}  // namespace spillway::chat_tests
