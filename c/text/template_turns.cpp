#include "text/template_turns.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/unicode.h"
#include "jinja/from_json.h"
#include "jinja/print.h"

namespace spillway {

using jinja::Context;
using jinja::string_value;
using jinja::Value;

// Qwen's wording, for a template that has none of its own.
constexpr std::string_view kBeforeTools =
    "# Tools\n\n"
    "You may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n"
    "<tools>\n";
constexpr std::string_view kAfterTools =
    "</tools>\n\n"
    "For each function call, return a json object with function name and arguments within "
    "<tool_call></tool_call> XML tags:\n"
    "<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>";

namespace {

struct Turn {
    std::string_view role;
    Value content = string_value(""), reasoning = string_value("");
    std::string_view name = {}, call_id = {};
    std::span<const ToolCall> calls = {};
};

using Turns = std::vector<Turn>;

}  // namespace

static Value foreign(std::string_view text) { return string_value(text, jinja::kForeignText); }

static void add_text(Context& c, Value* text, std::initializer_list<Value> parts) {
    for (const Value& part : parts) append(c, text, part);
}

static void add_paragraph(Context& c, Value* text, const Value& more) {
    add_text(c, text, {string_value(text->size > 0 && more.size > 0 ? "\n\n" : ""), more});
}

static Turns given_turns(Context& c, const Rendering& r) {
    Turns turns;
    bool has_question = false;
    for (const Message& message : r.messages) {
        Turn turn = {.role = message.role,
                     .reasoning = foreign(message.reasoning),
                     .name = message.name,
                     .call_id = message.tool_call_id,
                     .calls = message.tool_calls};
        const bool is_first_question = message.role == "user" && !has_question;
        has_question |= is_first_question;
        for (const std::string& part : message.content)
            append(c, &turn.content,
                   string_value(part, is_first_question ? kFirstQuestion : jinja::kForeignText));
        turns.push_back(turn);
    }
    // The space shows whether the template trims the text.
    if (r.prefill != Prefill::none)
        append(c, r.prefill == Prefill::content ? &turns.back().content : &turns.back().reasoning, "... ",
               kPrefillEnd);
    return turns;
}

// Blank text has no arguments, and any other that is not an object is one string, named "arguments".
static Value arguments_of(Context& c, const ToolCall& call) {
    Json parsed;
    const Status status = parse_json(call.arguments, "arguments", &parsed, kMaxRequestMembers);
    if (status.ok() && parsed.is_object()) return jinja::from_json(c, parsed);
    if (trim_spaces(call.arguments).empty()) return jinja::kEmptyDict;
    return copy_dict(c, {{string_value("arguments"), foreign(call.arguments)}});
}

static Value function_of(Context& c, const ToolCall& call, bool argument_object) {
    const Value arguments = arguments_of(c, call);
    return copy_dict(c, {{string_value("name"), foreign(call.name), string_value("arguments"),
                          argument_object ? arguments : to_json(c, arguments, {})}});
}

// ---- Tools, for a template that would leave them out

static void list_tools(Context& c, Turns& turns, const Value& tools, std::string_view default_system) {
    if (turns[0].role != "system") turns.insert(turns.begin(), {"system", string_value(default_system)});
    Value& text = turns[0].content;
    add_paragraph(c, &text, string_value(kBeforeTools));
    for (uint32_t i = 0; i < tools.size; i++)
        add_text(c, &text, {to_json(c, item_at(tools, i), {}), string_value("\n")});
    append(c, &text, string_value(kAfterTools));
}

// Moves a turn's calls into its text, in the form in which the model generates them.
static void write_calls(Context& c, Turn& turn, CallFormat format) {
    Value all = jinja::kEmptyList;
    for (const ToolCall& call : std::exchange(turn.calls, {})) push(c, &all, function_of(c, call, true));
    if (format == CallFormat::granite && all.size > 0) {
        add_text(c, &turn.content, {string_value("<|tool_call|>"), to_json(c, all, {})});
        return;
    }
    for (uint32_t i = 0; i < all.size; i++)
        add_text(c, &turn.content,
                 {string_value(turn.content.size > 0 ? "\n<tool_call>\n" : "<tool_call>\n"),
                  to_json(c, all.items[i], {}), string_value("\n</tool_call>")});
}

// Results that follow each other share a user's turn.
static Turns with_results_as_questions(Context& c, const Turns& turns) {
    Turns fitted;
    for (size_t i = 0; i < turns.size(); i++) {
        if (turns[i].role != "tool") {
            fitted.push_back(turns[i]);
            continue;
        }
        const bool is_first = i == 0 || turns[i - 1].role != "tool";
        if (is_first) fitted.push_back({"user"});
        add_text(c, &fitted.back().content,
                 {string_value(is_first ? "<tool_response>\n" : "\n<tool_response>\n"), turns[i].content,
                  string_value("\n</tool_response>")});
    }
    return fitted;
}

// Each call gets a turn, followed by its result: that of the same id, or else of the same position.
static Turns with_single_calls(const Turns& turns) {
    Turns fitted;
    for (size_t next = 0; next < turns.size();) {
        const Turn& turn = turns[next++];
        if (turn.calls.size() < 2) {
            fitted.push_back(turn);
            continue;
        }
        const CallPositions positions = call_positions(turn.calls);
        std::vector<Turns> results(turn.calls.size());
        for (const size_t first = next; next < turns.size() && turns[next].role == "tool"; next++) {
            const auto known = positions.find(turns[next].call_id);
            results[known != positions.end() ? known->second : std::min(next - first, results.size() - 1)]
                .push_back(turns[next]);
        }
        for (size_t i = 0; i < results.size(); i++) {
            fitted.push_back(i == 0 ? turn : Turn{turn.role});
            fitted.back().calls = turn.calls.subspan(i, 1);
            fitted.insert(fitted.end(), results[i].begin(), results[i].end());
        }
    }
    return fitted;
}

// ---- Roles, for a template that is strict about their order

// System text that cannot be where it is becomes the user's, or joins the system text before it.
static Turns with_fitting_roles(Context& c, const Turns& turns, const TemplateSkills& skills) {
    Turns fitted;
    for (Turn turn : turns) {
        const bool is_leading = fitted.empty() || (fitted.size() == 1 && fitted[0].role == "system");
        if (turn.role == "system" && !(is_leading ? skills.first_system : skills.late_system))
            turn.role = "user";
        if (is_leading && turn.role != "system" && turn.role != "user" && !skills.answer_first)
            fitted.push_back({"user"});
        const bool repeats =
            !fitted.empty() && fitted.back().role == turn.role && fitted.back().calls.empty();
        const bool may_repeat = turn.role == "system" ? skills.late_system && skills.answer_first
                                                      : skills.repeated_roles || turn.role == "tool";
        if (!repeats || may_repeat) {
            fitted.push_back(turn);
            continue;
        }
        add_paragraph(c, &fitted.back().content, turn.content);
        add_paragraph(c, &fitted.back().reasoning, turn.reasoning);
        fitted.back().calls = turn.calls;
    }
    if (!skills.no_question && std::ranges::count(fitted, "user", &Turn::role) == 0)
        fitted.insert(fitted.begin() + (fitted[0].role == "system" ? 1 : 0), {"user"});
    return fitted;
}

// With the keys that transformers would pass on from a client.
static Value message_of(Context& c, const Turn& turn, const TemplateSkills& skills) {
    Value calls = jinja::kEmptyList;
    for (const ToolCall& call : turn.calls)
        push(c, &calls,
             copy_dict(c,
                       {{string_value("id"), foreign(call.id), string_value("type"), string_value("function"),
                         string_value("function"), function_of(c, call, skills.argument_objects)}}));
    std::vector<Value> entries = {string_value("role"), string_value(turn.role), string_value("content"),
                                  turn.content};
    const std::pair<const char*, Value> optional[] = {{"reasoning_content", turn.reasoning},
                                                      {"thinking", turn.reasoning},
                                                      {"name", foreign(turn.name)},
                                                      {"tool_call_id", foreign(turn.call_id)},
                                                      {"tool_calls", calls}};
    for (const auto& [key, value] : optional)
        if (value.size > 0) entries.insert(entries.end(), {string_value(key), value});
    return copy_dict(c, entries);
}

Value template_messages(Context& c, const TemplateSkills& skills, const Rendering& r, const Value& tools) {
    Turns turns = given_turns(c, r);
    if (!skills.tools && is_true(tools)) list_tools(c, turns, tools, r.format.templates->default_system);
    for (Turn& turn : turns)
        if (!skills.calls) write_calls(c, turn, r.format.calls);
    if (!skills.parallel_calls) turns = with_single_calls(turns);
    if (!skills.results) turns = with_results_as_questions(c, turns);
    Value messages = jinja::kEmptyList;
    for (const Turn& turn : with_fitting_roles(c, turns, skills))
        push(c, &messages, message_of(c, turn, skills));
    return messages;
}

}  // namespace spillway
