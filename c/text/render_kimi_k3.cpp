// Kimi K3's chat format, XTML: tags made of three markers and ordinary text.
//   <|open|>message role="user"<|sep|>Hi<|close|>message<|sep|><|end_of_msg|>
// Every segment is tokenised alone, down to the quotes of an attribute, so where segments end is part of
// the format. So are the wordings of the system messages.
#include <span>
#include <utility>

#include "text/render.h"
#include "text/tool_json.h"
#include "text/unicode.h"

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

static void put_message(PromptWriter& w, const Message& message, bool thinking) {
    Attributes attributes = {{"role", message.role}};
    if (!message.name.empty()) attributes.emplace_back("name", message.name);
    open_tag(w, "message", attributes);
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

static Status put_results(PromptWriter& w, Run results, OpenCalls& open) {
    const bool by_id = sort_results(results, open.positions);
    for (const Message* result : results) {
        std::string name = by_id ? open.calls[open.positions[result->tool_call_id]].name : result->name;
        if (name.empty() && open.answered < open.calls.size()) name = open.calls[open.answered].name;
        if (name.empty()) return fail("a tool message answers no call; give it a tool_call_id or a name");
        open_tag(w, "message",
                 {{"role", "tool"}, {"tool", name}, {"index", std::to_string(++open.answered)}});
        put_content(w, *result);
        end_message(w);
    }
    return {};
}

static Status put_messages(PromptWriter& w, const ChatRequest& request) {
    OpenCalls open;
    Run results;
    for (const Message& message : request.messages) {
        if (message.role == "tool") {
            results.push_back(&message);
            continue;
        }
        TRY(put_results(w, std::exchange(results, {}), open));
        if (message.role == "assistant") open = {message.tool_calls, call_positions(message.tool_calls)};
        if (message.role == "user") begin_user_turn(w);
        put_message(w, message, request.thinking);
    }
    return put_results(w, results, open);
}

static Status put_tools(PromptWriter& w, std::string_view tools) {
    std::string sorted;
    TRY(sort_json(tools, "tools", &sorted));
    put_directive(
        w, "tool-declare",
        "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n" + sorted + "\n```");
    return {};
}

static Status put_effort(PromptWriter& w, const std::string& effort) {
    // The vendor refuses "medium", though its own wording lists it.
    TRY(check_effort(effort));
    put_directive(w, "thinking-effort",
                  "`thinking_effort` guides on how much to think in your thinking channel (not including the "
                  "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
                  "Now the system is invoked with `thinking_effort=" +
                      effort + "`.");
    return {};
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

Status render_kimi_k3(PromptWriter& w, const ChatRequest& request) {
    if (!request.tools.empty()) TRY(put_tools(w, request.tools));
    if (request.thinking)
        TRY(put_effort(w, request.reasoning_effort.empty() ? "max" : request.reasoning_effort));
    TRY(put_messages(w, request));
    if (request.tool_choice != ToolChoice::automatic || request.response_format != ResponseFormat::text)
        end_turns(w);  // history keeps all but these directives
    if (request.tool_choice != ToolChoice::automatic)
        put_tool_choice(w, request.tool_choice == ToolChoice::required);
    if (request.response_format != ResponseFormat::text) TRY(put_response_format(w, request));
    if (request.generation_prompt) {
        open_tag(w, "message", {{"role", "assistant"}});
        open_tag(w, request.thinking ? "think" : "response");
    }
    return {};
}

}  // namespace spillway
