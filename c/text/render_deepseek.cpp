// The chat formats of DeepSeek V3.2, V4 and V4.1. System text is bare, and a user's turn opens the answer:
//   <｜begin▁of▁sentence｜>Be brief.<｜User｜>Hi<｜Assistant｜><think>
// The first two differ in their wording, and in where the results of tools go. V4.1 is V4 with a marker
// before system text, a number for the effort, and other names for its tags.
#include <algorithm>

#include "text/deepseek_wording.h"
#include "text/markers.h"
#include "text/render.h"

namespace spillway {

namespace {

struct Conversation {
    const Rendering& r;
    bool v4, v41;           // V4.1 is both
    int64_t last_question;  // the reasoning before it is dropped
    std::vector<std::string> tools = {};
    std::string schema = {};  // empty for none
};

}  // namespace

std::string dsml_spelling(CallFormat calls, std::string_view text) {
    constexpr std::string_view kBlockPrefix = "tool_";
    const bool is_block = text.starts_with(kBlockPrefix);
    const std::string name(text.substr(is_block ? kBlockPrefix.size() : 0));
    if (calls == CallFormat::deepseek_v41) return ' ' + name;
    return calls == CallFormat::deepseek_v32 && is_block ? "function_" + name : std::string(text);
}

static void put(PromptWriter& w, std::string_view markup) { put_markup(w, kDeepseekMarkers, markup); }

// Markup that has V4's tags.
static void put_tags(PromptWriter& w, const Conversation& c, std::string_view markup) {
    constexpr std::string_view kMarker = "｜DSML｜";
    size_t end = markup.find(kMarker);
    put(w, markup.substr(0, end));
    while (end != markup.npos) {
        markup.remove_prefix(end + kMarker.size());
        end = markup.find(kMarker);
        put(w, std::string(kMarker) + dsml_spelling(c.r.format.calls, markup.substr(0, end)));
    }
}

static void open_v41_system(PromptWriter& w, const Conversation& c) {
    const Rendering& r = c.r;
    if (r.thinking || !c.tools.empty() || !c.schema.empty() || r.messages[0].role == "system")
        put_marker(w, kDeepseekSystem);
    if (r.thinking) put_text(w, strf(kV41Effort, r.effort == "low" ? 50 : r.effort == "max" ? 100 : 75));
}

static void put_effort(PromptWriter& w, const Rendering& r) {
    if (r.effort == "high" && r.format.has_revised_efforts) put_text(w, kV4HighEffort);
    if (r.effort == "max") put_text(w, r.format.has_revised_efforts ? kV4MaxEffort : kV4HighEffort);
}

static void put_declarations(PromptWriter& w, const Conversation& c) {
    if (!c.tools.empty()) {
        put_text(w, "\n\n");
        put_tags(w, c, c.v4 ? kV4BeforeTools : kV32BeforeTools);
        for (size_t i = 0; i < c.tools.size(); i++) put_text(w, (i > 0 ? "\n" : "") + c.tools[i]);
        put(w, c.v4 ? kV4AfterTools : kV32AfterTools);
    }
    if (c.schema.empty()) return;
    put_text(w, "\n\n");
    put_text(w, kBeforeSchema);
    put_text(w, c.schema);
}

static void put_call(PromptWriter& w, const Conversation& c, const ToolCall& call) {
    put_tags(w, c, "<｜DSML｜invoke name=\"");
    put_text(w, call.name + "\">\n");
    const std::vector<Argument> arguments = spell_arguments(call.arguments);
    for (const Argument& a : arguments) {
        const bool is_string = std::string_view(a.type) == "string";
        put_tags(w, c, "<｜DSML｜parameter name=\"");
        put_text(w, a.key + (is_string ? R"(" string="true">)" : R"(" string="false">)") + a.value);
        put_tags(w, c, "</｜DSML｜parameter>\n");
    }
    if (arguments.empty()) put_text(w, "\n");
    put_tags(w, c, "</｜DSML｜invoke>\n");
}

// Opens the answer that is, or would be, message `at`. True if it leaves a think block open.
static bool open_answer(PromptWriter& w, const Conversation& c, int64_t at) {
    // V3.2 reads results inside the turn that made the calls.
    const bool goes_on = !c.v4 && at > 0 && c.r.messages[at - 1].role == "tool";
    const bool thinks = c.r.thinking && at > c.last_question;
    if (c.v4) end_turns(w);
    put(w, goes_on ? "\n\n" : "<｜Assistant｜>");
    if (!c.v4) end_turns(w);
    put(w, thinks ? "<think>" : "</think>");
    return thinks;
}

static void put_assistant(PromptWriter& w, const Conversation& c, int64_t at) {
    const Message& message = c.r.messages[at];
    const Prefill prefill = at + 1 == std::ssize(c.r.messages) ? c.r.prefill : Prefill::none;
    const bool thinks = open_answer(w, c, at);
    if (thinks) put_text(w, message.reasoning);
    if (prefill == Prefill::reasoning) return;
    if (thinks) put(w, "</think>");
    put_text(w, joined_content(message));
    if (prefill == Prefill::content) return;
    if (!message.tool_calls.empty()) {
        put_tags(w, c, "\n\n<｜DSML｜tool_calls>\n");
        for (const ToolCall& call : message.tool_calls) put_call(w, c, call);
        put_tags(w, c, "</｜DSML｜tool_calls>");
    }
    put(w, "<｜end▁of▁sentence｜>");
}

// Takes one user message or a run of results, and the system messages that follow, which are the user's too.
static void put_v32_question(PromptWriter& w, const Conversation& c, int64_t* next) {
    const std::span<const Message> messages = c.r.messages;
    const Run results = take_run(messages, next, {"tool"});
    if (!results.empty()) {
        put_text(w, "\n\n<function_results>");
        for (const Message* result : results)
            put_text(w, "\n<result>" + joined_content(*result) + "</result>");
        put_text(w, "\n</function_results>");
    }
    Run texts;
    if (results.empty()) texts.push_back(&messages[(*next)++]);
    for (const Message* system : take_run(messages, next, {"system"})) texts.push_back(system);
    for (const Message* message : texts) {
        if (message == texts[0]) begin_user_turn(w);
        put(w, message == texts[0] ? "<｜User｜>" : "\n\n");
        put_text(w, joined_content(*message));
    }
    // The vendor opens an answer after every question, even if none follows.
    if (*next < std::ssize(messages) && messages[*next].role != "assistant") open_answer(w, c, *next);
}

// Takes a run of messages that are not the assistant's, which make one turn. In V4.1 a system message ends
// it.
static void put_v4_question(PromptWriter& w, const Conversation& c, const CallPositions& calls,
                            int64_t* next) {
    const Run parts = c.v41 ? take_run(c.r.messages, next, {"user", "tool"})
                            : take_run(c.r.messages, next, {"user", "tool", "system"});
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
}

static void put_messages(PromptWriter& w, const Conversation& c) {
    const std::span<const Message> messages = c.r.messages;
    if (messages[0].role != "system") put_declarations(w, c);
    CallPositions calls;
    for (int64_t next = 0; next < std::ssize(messages);) {
        const Message& message = messages[next];
        if (message.role == "system") {
            if (next > 0 && c.v41) put_marker(w, kDeepseekSystem);
            if (next > 0 && !c.v41 && messages[next - 1].role == "system") put_text(w, "\n\n");
            put_text(w, joined_content(message));
            if (next == 0) put_declarations(w, c);
            next++;
        } else if (message.role == "assistant") {
            put_assistant(w, c, next++);
            if (!message.tool_calls.empty()) calls = call_positions(message.tool_calls);
        } else if (c.v4) {
            put_v4_question(w, c, calls, &next);
        } else {
            put_v32_question(w, c, &next);
        }
    }
    if (c.r.opens_turn) open_answer(w, c, std::ssize(messages));
}

Status render_deepseek(PromptWriter& w, const Rendering& r) {
    const ChatRequest& request = r.request;
    Conversation c = {r, r.format.calls != CallFormat::deepseek_v32,
                      r.format.calls == CallFormat::deepseek_v41, last_with_role(r.messages, "user")};
    const int64_t last_system = last_with_role(r.messages, "system");
    if (c.v41 && last_system > 0) c.last_question = std::max(c.last_question, last_system);
    if (offers_tools(request)) TRY(spell_functions(request.tools, &c.tools));
    if (c.v4)
        c.last_question =
            c.tools.empty() ? std::max(c.last_question, last_with_role(r.messages, "tool")) : -1;
    if (request.response_format == ResponseFormat::json_object) c.schema = R"({"type": "json_object"})";
    if (request.response_format == ResponseFormat::json_schema)
        TRY(space_json(request.response_schema, "the response schema", &c.schema));
    put(w, "<｜begin▁of▁sentence｜>");
    if (c.v41)
        open_v41_system(w, c);
    else
        put_effort(w, r);
    put_messages(w, c);
    return {};
}

}  // namespace spillway
