// The chat format of GLM-5 to 5.3. A turn has no end: the marker of the next one closes it.
//   [gMASK]<sop><|user|>Hi<|assistant|><think>A greeting.</think>Hello.<|user|>
// The wording around the tools is part of the format.
#include <algorithm>

#include "text/markers.h"
#include "text/render.h"
#include "text/unicode.h"

namespace spillway {

constexpr std::string_view kBeforeTools =
    "\n"
    "# Tools\n\n"
    "You may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n"
    "<tools>\n";
constexpr std::string_view kAfterTools =
    "</tools>\n\n"
    "For each function call, output the function name and arguments within the following XML format:\n"
    "<tool_call>{function-name}<arg_key>{arg-key-1}</arg_key><arg_value>{arg-value-1}</"
    "arg_value><arg_key>{arg-key-2}</arg_key><arg_value>{arg-value-2}</arg_value>...</tool_call>";

static void put_element(PromptWriter& w, const char* open, std::string_view text, const char* close) {
    put_marker(w, open);
    put_text(w, text);
    put_marker(w, close);
}

static Status put_effort(PromptWriter& w, ChatStyle style, const ChatRequest& request) {
    const std::string& effort = request.reasoning_effort;
    if (style < ChatStyle::glm52) return effort.empty() ? Status{} : refuse_field("reasoning_effort");
    if (!request.thinking) return {};
    TRY(check_effort(effort));
    // 5.2 has no Low, and its template writes the default instead.
    const bool low = effort == "low" && style == ChatStyle::glm53;
    put_marker(w, "<|system|>");
    put_text(w, "Reasoning Effort: ");
    put_text(w, low ? "Low" : effort == "high" ? "High" : "Max");
    return {};
}

static Status put_tools(PromptWriter& w, ChatStyle style, const ChatRequest& request) {
    std::vector<std::string> tools;
    TRY(offered_tools(request, style == ChatStyle::glm5 ? ToolEncoding::whole : ToolEncoding::bare_function,
                      &tools));
    if (tools.empty()) return {};
    put_marker(w, "<|system|>");
    put_text(w, kBeforeTools);
    for (const std::string& tool : tools) put_text(w, tool + '\n');
    put_markup(w, kGlmMarkers, kAfterTools);
    return {};
}

// Some clients send the reasoning back as a think block at the head of the content.
struct Thought {
    std::string reasoning, content;
};

static Thought split_thought(const Message& message) {
    constexpr std::string_view kOpen = "<think>", kClose = "</think>";
    const std::string content = joined_content(message);
    const size_t close = content.find(kClose);
    if (!message.reasoning.empty() || close == content.npos) return {message.reasoning, content};
    const size_t open = content.rfind(kOpen, close), start = open == content.npos ? 0 : open + kOpen.size();
    return {content.substr(start, close - start), content.substr(content.rfind(kClose) + kClose.size())};
}

static void put_no_thought(PromptWriter& w, ChatStyle style) {
    if (style >= ChatStyle::glm52) put_marker(w, "<think>");
    put_marker(w, "</think>");
}

static void put_call(PromptWriter& w, const ToolCall& call) {
    put_marker(w, "<tool_call>");
    put_text(w, call.name);
    for (const Argument& a : spell_arguments(call.arguments)) {
        put_element(w, "<arg_key>", a.key, "</arg_key>");
        put_element(w, "<arg_value>", a.value, "</arg_value>");
    }
    put_marker(w, "</tool_call>");
}

// A `current` message follows the user's last one.
static void put_assistant(PromptWriter& w, ChatStyle style, const Message& message, bool current,
                          bool clears) {
    const Thought said = split_thought(message);
    put_marker(w, "<|assistant|>");
    if (said.reasoning.empty() ? current && style == ChatStyle::glm51 : current || !clears)
        put_element(w, "<think>", style < ChatStyle::glm52 ? trim_spaces(said.reasoning) : said.reasoning,
                    "</think>");
    else
        put_no_thought(w, style);
    put_text(w, trim_spaces(said.content));
    for (const ToolCall& call : message.tool_calls) put_call(w, call);
}

// The order given stands if any id is unknown or used twice.
static Run in_call_order(const Run& results, std::span<const ToolCall> calls) {
    const CallPositions positions = call_positions(calls);
    const auto same_call = [](const Message* a, const Message* b) {
        return a->tool_call_id == b->tool_call_id;
    };
    Run sorted = results;
    const bool clear = positions.size() == calls.size() && sort_results(sorted, positions) &&
                       std::adjacent_find(sorted.begin(), sorted.end(), same_call) == sorted.end();
    return clear ? sorted : results;
}

static void put_messages(PromptWriter& w, ChatStyle style, const ChatRequest& request) {
    const std::span<const Message> messages = request.messages;
    const int64_t last_user = last_with_role(messages, "user");
    const bool clears = request.clear_thinking.value_or(style != ChatStyle::glm53);
    std::span<const ToolCall> calls;
    for (int64_t next = 0; next < std::ssize(messages);) {
        if (const Run results = take_run(messages, &next, {"tool"}); !results.empty()) {
            put_marker(w, "<|observation|>");
            for (const Message* result : style == ChatStyle::glm53 ? in_call_order(results, calls) : results)
                put_element(w, "<tool_response>", joined_content(*result), "</tool_response>");
            continue;
        }
        const Message& message = messages[next++];
        calls = message.tool_calls;
        if (message.role == "assistant") {
            put_assistant(w, style, message, next > last_user, clears);
        } else {
            if (message.role == "user") begin_user_turn(w);
            put_marker(w, message.role == "user" ? "<|user|>" : "<|system|>");
            put_text(w, joined_content(message));
        }
    }
}

Status render_glm(PromptWriter& w, ChatStyle style, const ChatRequest& request) {
    if (style == ChatStyle::glm53 && !request.thinking)
        return fail("GLM-5.3 has no mode without thinking; leave thinking on");
    put_markup(w, kGlmMarkers, "[gMASK]<sop>");
    TRY(put_effort(w, style, request));
    TRY(put_tools(w, style, request));
    put_messages(w, style, request);
    end_turns(w);
    if (!request.generation_prompt) return {};
    put_marker(w, "<|assistant|>");
    if (request.thinking)
        put_marker(w, "<think>");
    else
        put_no_thought(w, style);
    return {};
}

}  // namespace spillway
