// The chat formats of DeepSeek V3.2 and V4. System text is bare, and a user's turn opens the answer:
//   <｜begin▁of▁sentence｜>Be brief.<｜User｜>Hi<｜Assistant｜><think>
// The two differ in their wording, and in where the results of tools go.
#include <algorithm>
#include <utility>

#include "text/deepseek_wording.h"
#include "text/markers.h"
#include "text/render.h"

namespace spillway {

namespace {

struct Conversation {
    const ChatRequest& request;
    bool v4;
    std::vector<std::string> tools = {};
    std::string schema = {};  // empty for none
};

}  // namespace

static void put(PromptWriter& w, std::string_view markup) { put_markup(w, kDeepseekMarkers, markup); }

static Status put_effort(PromptWriter& w, ChatStyle style, const ChatRequest& request) {
    const std::string& effort = request.reasoning_effort;
    if (style == ChatStyle::deepseek_v32) return effort.empty() ? Status{} : refuse_field("reasoning_effort");
    if (!request.thinking) return {};
    TRY(check_effort(effort));
    const bool is_0731 = style == ChatStyle::deepseek_v4_0731;
    if (effort == "high" && is_0731) put_text(w, kV4HighEffort);
    if (effort == "max") put_text(w, is_0731 ? kV4MaxEffort : kV4HighEffort);
    return {};
}

static void put_declarations(PromptWriter& w, const Conversation& c) {
    if (!c.tools.empty()) {
        put_text(w, "\n\n");
        put(w, c.v4 ? kV4BeforeTools : kV32BeforeTools);
        for (size_t i = 0; i < c.tools.size(); i++) put_text(w, (i > 0 ? "\n" : "") + c.tools[i]);
        put(w, c.v4 ? kV4AfterTools : kV32AfterTools);
    }
    if (c.schema.empty()) return;
    put_text(w, "\n\n");
    put_text(w, kBeforeSchema);
    put_text(w, c.schema);
}

static void put_call(PromptWriter& w, const ToolCall& call) {
    put(w, "<｜DSML｜invoke name=\"");
    put_text(w, call.name + "\">\n");
    const std::vector<Argument> arguments = spell_arguments(call.arguments);
    for (const Argument& a : arguments) {
        const bool is_string = std::string_view(a.type) == "string";
        put(w, "<｜DSML｜parameter name=\"");
        put_text(w, a.key + (is_string ? R"(" string="true">)" : R"(" string="false">)") + a.value);
        put(w, "</｜DSML｜parameter>\n");
    }
    if (arguments.empty()) put_text(w, "\n");
    put(w, "</｜DSML｜invoke>\n");
}

static void put_assistant(PromptWriter& w, const Conversation& c, const Message& message, bool thinks) {
    if (thinks) {
        put_text(w, message.reasoning);
        put(w, "</think>");
    }
    put_text(w, joined_content(message));
    if (!message.tool_calls.empty()) {
        put(w, c.v4 ? "\n\n<｜DSML｜tool_calls>\n" : "\n\n<｜DSML｜function_calls>\n");
        for (const ToolCall& call : message.tool_calls) put_call(w, call);
        put(w, c.v4 ? "</｜DSML｜tool_calls>" : "</｜DSML｜function_calls>");
    }
    put(w, "<｜end▁of▁sentence｜>");
}

// Takes one user message or a run of results. True if it leaves a think block open.
static bool put_v32_question(PromptWriter& w, const Conversation& c, int64_t last_user, int64_t* next) {
    const std::span<const Message> messages = c.request.messages;
    const Run results = take_run(messages, next, {"tool"});
    if (results.empty()) {
        begin_user_turn(w);
        put(w, "<｜User｜>");
        put_text(w, joined_content(messages[(*next)++]));
    } else {
        put_text(w, "\n\n<function_results>");
        for (const Message* result : results)
            put_text(w, "\n<result>" + joined_content(*result) + "</result>");
        put_text(w, "\n</function_results>");
    }
    if (*next == std::ssize(messages) && !c.request.generation_prompt) return false;
    const bool thinks = c.request.thinking && *next > last_user;
    put(w, results.empty() ? "<｜Assistant｜>" : "\n\n");
    end_turns(w);
    put(w, thinks ? "<think>" : "</think>");
    return thinks;
}

// Takes a run of user messages and results, which make one turn. True if it leaves a think block open.
static bool put_v4_question(PromptWriter& w, const Conversation& c, const CallPositions& calls,
                            int64_t last_question, int64_t* next) {
    const std::span<const Message> messages = c.request.messages;
    const Run parts = take_run(messages, next, {"user", "tool"});
    Run results = parts;
    std::erase_if(results, [](const Message* m) { return m->role != "tool"; });
    sort_results(results, calls);

    begin_user_turn(w);
    put(w, "<｜User｜>");
    for (size_t i = 0, answered = 0; i < parts.size(); i++) {
        if (i > 0) put_text(w, "\n\n");
        if (parts[i]->role == "tool")
            put_text(w, "<tool_result>" + joined_content(*results[answered++]) + "</tool_result>");
        else
            put_text(w, joined_content(*parts[i]));
    }
    if (*next == std::ssize(messages) ? !c.request.generation_prompt : messages[*next].role != "assistant")
        return false;
    const bool thinks = c.request.thinking && (!c.tools.empty() || *next > last_question);
    end_turns(w);
    put(w, thinks ? "<｜Assistant｜><think>" : "<｜Assistant｜></think>");
    return thinks;
}

static void put_messages(PromptWriter& w, const Conversation& c) {
    const std::span<const Message> messages = c.request.messages;
    const int64_t last_user = last_with_role(messages, "user");
    const int64_t last_question = std::max(last_user, last_with_role(messages, "tool"));
    bool declared = last_with_role(messages, "system") < 0, thinks = false;
    if (declared) put_declarations(w, c);
    CallPositions calls;
    for (int64_t next = 0; next < std::ssize(messages);) {
        const Message& message = messages[next];
        if (message.role == "system") {
            put_text(w, joined_content(message));
            if (!declared) put_declarations(w, c);
            declared = true;
            next++;
        } else if (message.role == "assistant") {
            put_assistant(w, c, message, std::exchange(thinks, false));
            if (!message.tool_calls.empty()) calls = call_positions(message.tool_calls);
            next++;
        } else {
            thinks = c.v4 ? put_v4_question(w, c, calls, last_question, &next)
                          : put_v32_question(w, c, last_user, &next);
        }
    }
}

Status render_deepseek(PromptWriter& w, ChatStyle style, const ChatRequest& request) {
    Conversation c = {.request = request, .v4 = style != ChatStyle::deepseek_v32};
    TRY(offered_tools(request, ToolEncoding::function, &c.tools));
    if (request.response_format == ResponseFormat::json_object) c.schema = R"({"type": "json_object"})";
    if (request.response_format == ResponseFormat::json_schema)
        TRY(space_json(request.response_schema, "the response schema", &c.schema));
    put(w, "<｜begin▁of▁sentence｜>");
    TRY(put_effort(w, style, request));
    put_messages(w, c);
    return {};
}

}  // namespace spillway
