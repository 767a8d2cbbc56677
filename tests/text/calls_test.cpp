// Tool calls and grammars. A format's renderer says how a model writes a reply, so it is the oracle here.
#include <nlohmann/json.hpp>

#include <random>

#include "base/os.h"
#include "text/chat_support.h"
#include "text/grammar.h"
#include "text/reasoning_budget.h"
#include "text/reply_grammar.h"
#include "text/stops.h"

namespace spillway::chat_tests {
namespace {

using Ids = std::vector<int32_t>;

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
    for (const std::string type : {"kimi_k3", "glm_moe_dsa", "deepseek_v32", "deepseek_v4", "llama"}) {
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
    Prompt before, after;
    REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &before));
    request.messages.push_back(answer);
    request.generation_prompt = false;
    REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &after));
    REQUIRE(std::equal(before.ids.begin(), before.ids.end(), after.ids.begin()));
    const auto start = after.ids.begin() + std::ssize(before.ids);
    return {start,
            std::find_if(start, after.ids.end(), [&](int32_t id) { return is_stop(chat.format, id); })};
}

ReplyPiece parse_ids(const Chat& chat, std::span<const int32_t> ids) {
    ReplyParser parser = reply_begin(chat.format, chat.tokenizer, true, kTools);
    ReplyPiece reply;
    for (size_t i = 0; i <= ids.size(); i++) {
        const ReplyPiece piece = i < ids.size() ? reply_feed(parser, ids[i]) : reply_finish(parser);
        reply.reasoning += piece.reasoning;
        reply.content += piece.content;
        reply.calls.insert(reply.calls.end(), piece.calls.begin(), piece.calls.end());
    }
    return reply;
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

// What is left of a character, or of the blank before a call, is no markup.
bool is_start_of(std::string part, const std::string& whole) {
    if (part.ends_with("\uFFFD")) part.resize(part.size() - 3);
    return (whole + "\n\n").starts_with(part);
}

TEST_CASE("every format's calls keep their types, and no markup shows wherever the reply is cut") {
    std::mt19937 random(8);
    for_each_format([&](const Chat& chat) {
        for (int round = 0; round < 6; round++) {
            const Message answer = random_answer(chat, random);
            const Ids ids = generated(chat, answer);
            const ReplyPiece whole = parse_ids(chat, ids);
            REQUIRE(whole.reasoning == answer.reasoning);
            REQUIRE(whole.content == answer.content[0]);
            REQUIRE(std::ranges::equal(whole.calls, answer.tool_calls, same_call));
            for (size_t end = 0; end < ids.size(); end++) {
                const ReplyPiece cut = parse_ids(chat, std::span(ids).first(end));
                REQUIRE_MESSAGE(is_start_of(cut.reasoning, whole.reasoning), cut.reasoning);
                REQUIRE_MESSAGE(is_start_of(cut.content, whole.content), cut.content);
                REQUIRE(cut.calls.size() <= whole.calls.size());
                REQUIRE(std::equal(cut.calls.begin(), cut.calls.end(), whole.calls.begin(), same_call));
            }
        }
    });
}

TEST_CASE("whatever a model garbles, a call that comes out has a name and an object") {
    std::mt19937 random(9);
    for_each_format([&](const Chat& chat) {
        const Ids ids = generated(chat, random_answer(chat, random));
        for (int round = 0; round < 150; round++) {
            Ids garbled = ids;
            for (int i = 0; i < 2; i++)
                garbled[random() % ids.size()] =
                    random() % 2 ? ids[random() % ids.size()] : int32_t(random() % 1010);
            for (const ToolCall& call : parse_ids(chat, garbled).calls)
                REQUIRE((!call.name.empty() && Json::parse(call.arguments).is_object()));
        }
    });
}

TEST_CASE("a call may follow thinking that was never closed") {
    const Chat glm("glm_moe_dsa");
    Ids ids = generated(glm, {.role = "assistant", .reasoning = "Hm.", .tool_calls = {{"", "wait", ""}}});
    std::erase(ids, find_control(glm.tokenizer, "</think>"));
    const ReplyPiece reply = parse_ids(glm, ids);
    CHECK((reply.reasoning == "Hm." && reply.content.empty() && reply.calls.size() == 1));
}

TEST_CASE(
    "a later prompt shares the ends of the system prompt and of the turns, though reasoning is dropped") {
    for_each_format([](const Chat& chat) {
        ChatRequest request = question();
        Prompt first, later, other;
        REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &first));
        request.messages.push_back({.role = "assistant", .content = {"Done."}});
        request.messages.push_back({.role = "user", .content = {"More"}});
        REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &later));
        request.messages[0].content = {"Stop"};
        REQUIRE_OK(chat_render(chat.format, chat.tokenizer, request, &other));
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
    Grammars grammars;
    Matcher matcher;

    explicit Constrained(const Chat& speaking) : chat(speaking) {
        REQUIRE_OK(grammars_open(chat.tokenizer, chat.format.stop_ids, &grammars));
    }

    Status start(const ChatRequest& request) {
        ReplyGrammar grammar;
        TRY(reply_grammar(chat.format, chat.tokenizer, request, &grammar));
        return matcher_open(grammars, grammar.lark, &matcher);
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

    // A model that knows nothing, but likes control tokens and quotes, which end free text.
    ReplyPiece babble(std::mt19937& random) {
        for (Ids reply; true;) {
            const Ids ids = allowed();
            REQUIRE((!ids.empty() && reply.size() < 5000));
            int32_t id = ids[random() % ids.size()];
            for (const int32_t liked : ids)
                if ((is_control(chat.tokenizer, liked) || liked == '"') && random() % 3 == 0) id = liked;
            if (is_stop(chat.format, id)) return parse_ids(chat, reply);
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
    });
}

TEST_CASE("whatever a model says within a grammar fits the schema" * doctest::skip(kNoLibrary)) {
    std::mt19937 random(11);
    for_each_format([&](const Chat& chat) {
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
            const ReplyPiece reply = model.babble(random);
            REQUIRE((reply.content.empty() && !reply.calls.empty() && reply.calls[0].name == "edit"));
            const Json arguments = Json::parse(reply.calls[0].arguments);
            CHECK((arguments.at("text").is_string() && arguments.at("line").get<int>() < 100));
            CHECK((arguments.value("tag", "ab").size() == 2 &&
                   arguments.value("spans", Json::array()).is_array()));
            REQUIRE_OK(model.start(json));
            CHECK(Json::parse(model.babble(random).content).at(1).is_boolean());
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
            const ReplyParser fresh = reply_begin(chat.format, chat.tokenizer, true);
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
                reasoning += reply_feed(parser, reply.back()).reasoning;
            }
            CHECK((parser.channel == ReplyChannel::content && budget_demand(budget, parser) == kNoToken));
            CHECK((std::string("ab想cd, and on and on.").starts_with(reasoning) && budget.tokens_left <= 0 &&
                   budget.tokens_left >= -2));
            if (kNoLibrary) continue;
            REQUIRE_OK(encode(chat.tokenizer, is_chatml(chat.format.style) ? "\n\n{}" : "{}", &reply));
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

    request = {.tools = R"([{"function": {"name": "f", "parameters": {"properties": {
                    "a": {"anyOf": [{"$ref": "#/properties/a"}, {"$ref": "#/properties/a"}]}}}}}])",
               .tool_choice = ToolChoice::required};
    CHECK_FAILS(model.start(request), "branches");
    Json wide = {{"$defs", {{"long", {{"description", std::string(20000, 'x')}}}}}};
    for (int i = 0; i < 1000; i++) wide["properties"][std::to_string(i)]["items"]["$ref"] = "#/$defs/long";
    request.tools = R"([{"function": {"name": "f", "parameters": )" + wide.dump() + "}}]";
    CHECK_FAILS(model.start(request), "too large");
    request.required_tool = "g";
    CHECK_FAILS(model.start(request), "tool_choice");
}

}  // namespace
}  // namespace spillway::chat_tests
