// Kimi K3's chat format, XTML: tags made of three markers and ordinary text.
//   <|open|>message role="user"<|sep|>Hi<|close|>message<|sep|><|end_of_msg|>
// Every segment is tokenised alone, down to the quotes of an attribute, so where segments end is part of
// the format. So are the wordings of the system messages.
#include <set>
#include <span>
#include <utility>

#include "base/unicode.h"
#include "text/render.h"
#include "text/tool_json.h"

namespace spillway {

using Attributes = std::vector<std::pair<std::string_view, std::string>>;

static void put_segment(PromptWriter& w, std::string_view text) {
    put_text(w, text);
    end_run(w);
}

static void open_tag(PromptWriter& w, std::string_view tag, const Attributes& attributes = {}) {
    put_marker(w, "<|open|>");
    put_segment(w, tag);
    for (const auto& [key, value] : attributes) {
        put_text(w, " ");
        put_segment(w, key);
        put_segment(w, "=\"");
        put_segment(w, escape_attribute(value));
        put_segment(w, "\"");
    }
    put_marker(w, "<|sep|>");
}

static void close_tag(PromptWriter& w, std::string_view tag) {
    put_marker(w, "<|close|>");
    put_segment(w, tag);
    put_marker(w, "<|sep|>");
}

static void put_element(PromptWriter& w, std::string_view tag, const Attributes& attributes,
                        std::string_view text) {
    open_tag(w, tag, attributes);
    put_segment(w, text);
    close_tag(w, tag);
}

static void put_content(PromptWriter& w, const Message& message) {
    for (const std::string& part : message.content) put_segment(w, part);
}

static void end_message(PromptWriter& w) {
    close_tag(w, "message");
    put_marker(w, "<|end_of_msg|>");
}

static void put_directive(PromptWriter& w, const char* type, std::string_view text) {
    open_tag(w, "message", {{"role", "system"}, {"type", type}});
    put_segment(w, text);
    end_message(w);
}

static void put_call(PromptWriter& w, const ToolCall& call, size_t index) {
    open_tag(w, "call", {{"tool", call.name}, {"index", std::to_string(index)}});
    std::vector<Argument> arguments;
    if (!split_arguments(call.arguments, &arguments) && !trim_spaces(call.arguments).empty())
        put_element(w, "json", {{"type", "object"}}, call.arguments);
    for (const Argument& a : arguments)
        put_element(w, "argument", {{"key", a.key}, {"type", a.type}}, a.value);
    close_tag(w, "call");
}

static void put_assistant_body(PromptWriter& w, const Message& message, bool thinking) {
    const bool blank = trim_spaces(message.reasoning).empty();
    if (thinking) put_element(w, "think", {}, blank ? "" : message.reasoning);
    open_tag(w, "response");
    put_content(w, message);
    close_tag(w, "response");
    if (message.tool_calls.empty()) return;
    open_tag(w, "tools");
    for (size_t i = 0; i < message.tool_calls.size(); i++) put_call(w, message.tool_calls[i], i + 1);
    close_tag(w, "tools");
}

static void open_message(PromptWriter& w, const Message& message) {
    Attributes attributes = {{"role", message.role}};
    if (!message.name.empty()) attributes.emplace_back("name", message.name);
    open_tag(w, "message", attributes);
}

static void put_prefill(PromptWriter& w, const Rendering& r) {
    const Message& message = r.messages.back();
    open_message(w, message);
    if (r.thinking) {
        open_tag(w, "think");
        put_segment(w, message.reasoning);
        if (r.prefill == Prefill::reasoning) return;
        close_tag(w, "think");
    }
    open_tag(w, "response");
    put_content(w, message);
}

static void put_message(PromptWriter& w, const Message& message, bool thinking) {
    open_message(w, message);
    if (message.role == "assistant")
        put_assistant_body(w, message, thinking);
    else
        put_content(w, message);
    end_message(w);
}

namespace {

struct OpenCalls {  // those of the latest assistant message
    std::span<const ToolCall> calls = {};
    CallPositions positions = {};
    size_t answered = 0;
};

}  // namespace

static void put_results(PromptWriter& w, Run results, OpenCalls& open) {
    const bool by_id = sort_results(results, open.positions);
    for (const Message* result : results) {
        std::string name = by_id ? open.calls[open.positions[result->tool_call_id]].name : result->name;
        if (name.empty() && open.answered < open.calls.size()) name = open.calls[open.answered].name;
        if (name.empty()) name = "unknown";
        open_tag(w, "message",
                 {{"role", "tool"}, {"tool", name}, {"index", std::to_string(++open.answered)}});
        put_content(w, *result);
        end_message(w);
    }
}

constexpr const char* kFirstTools = "# Tools\nHere are the available tools, described in JSONSchema.";
constexpr const char* kLaterTools =
    "## New Tools Available\n"
    "The system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.";

static Status put_tools(PromptWriter& w, const std::string& heading, std::string_view tools) {
    std::string sorted;
    TRY(sort_json(tools, "tools", &sorted));
    put_directive(w, "tool-declare", heading + "\n\n```json\n" + sorted + "\n```");
    return {};
}

// Declares the request's tools, except those that a later message declares.
static Status put_first_tools(PromptWriter& w, const Rendering& r) {
    std::set<std::string> later;
    for (const Message& message : r.messages)
        for (std::string& tool : split_list(message.tools)) later.insert(std::move(tool));
    if (later.empty()) return put_tools(w, kFirstTools, r.request.tools);
    std::string first;
    for (const std::string& tool : split_list(r.request.tools))
        if (!later.contains(tool)) first += (first.empty() ? '[' : ',') + tool;
    return first.empty() ? Status{} : put_tools(w, kFirstTools, first + ']');
}

static Status put_messages(PromptWriter& w, const Rendering& r) {
    OpenCalls open;
    Run results;
    for (const Message& message :
         r.messages.first(r.messages.size() - (r.prefill == Prefill::none ? 0 : 1))) {
        if (message.role == "tool") {
            results.push_back(&message);
            continue;
        }
        put_results(w, std::exchange(results, {}), open);
        if (message.role == "assistant") open = {message.tool_calls, call_positions(message.tool_calls)};
        if (message.role == "user") begin_user_turn(w);
        if (!message.tools.empty()) TRY(put_tools(w, kLaterTools, message.tools));
        const bool only_declares =
            !message.tools.empty() && message.role == "system" && joined_content(message).empty();
        if (!only_declares) put_message(w, message, r.thinking);
    }
    put_results(w, results, open);
    return {};
}

static void put_effort(PromptWriter& w, const std::string& effort) {
    // The vendor refuses "medium", though its own wording lists it.
    put_directive(w, "thinking-effort",
                  "`thinking_effort` guides on how much to think in your thinking channel (not including the "
                  "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
                  "Now the system is invoked with `thinking_effort=" +
                      effort + "`.");
}

static void put_tool_choice(PromptWriter& w, bool required) {
    put_directive(w, "tool-choice",
                  strf("The system is invoked with `tool_choice=%s`.\nYou MUST %s tools in the next message.",
                       required ? "required" : "none", required ? "call" : "NOT call any"));
}

static Status put_response_format(PromptWriter& w, const ChatRequest& request) {
    const bool has_schema = request.response_format == ResponseFormat::json_schema;
    std::string text = strf(
        "The system is invoked with `response_format=%s`.\nYour response must be raw JSON data without "
        "markdown code blocks (```json) or any additional formatting.",
        has_schema ? "json_schema" : "json_object");
    if (has_schema) {
        std::string schema;
        TRY(sort_json(request.response_schema, "the response schema", &schema));
        text += "\nThe JSON data must match the following schema:\n```json\n" + schema + "\n```";
    }
    put_directive(w, "response-format", text);
    return {};
}

Status render_kimi_k3(PromptWriter& w, const Rendering& r) {
    const ChatRequest& request = r.request;
    if (!request.tools.empty()) TRY(put_first_tools(w, r));
    if (r.thinking) put_effort(w, r.effort.empty() ? "max" : r.effort);
    TRY(put_messages(w, r));
    if (request.tool_choice != ToolChoice::automatic || request.response_format != ResponseFormat::text)
        end_turns(w);  // history keeps all but these directives
    if (request.tool_choice != ToolChoice::automatic)
        put_tool_choice(w, request.tool_choice == ToolChoice::required);
    if (request.response_format != ResponseFormat::text) TRY(put_response_format(w, request));
    if (r.prefill != Prefill::none) put_prefill(w, r);
    if (r.opens_turn) {
        open_tag(w, "message", {{"role", "assistant"}});
        open_tag(w, r.thinking ? "think" : "response");
    }
    return {};
}

}  // namespace spillway
