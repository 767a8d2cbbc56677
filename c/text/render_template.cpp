// A prompt from a model's own template. Control tokens are read only in the text that the template holds.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/unicode.h"
#include "jinja/from_json.h"
#include "text/template_turns.h"

namespace spillway {

using jinja::string_value;
using jinja::Value;

static int64_t message_bytes(const Message& message) {
    size_t bytes = 64 + message.reasoning.size() + message.name.size();
    for (const std::string& part : message.content) bytes += part.size();
    for (const ToolCall& call : message.tool_calls) bytes += 64 + call.name.size() + call.arguments.size();
    return int64_t(bytes);
}

// The limits grow with the request, up to a ceiling, so that a template can loop over all messages for each
// message.
static jinja::Limits limits_for(const Rendering& r) {
    int64_t bytes = std::ssize(r.request.tools) + std::ssize(r.request.template_kwargs);
    for (const Message& message : r.messages) bytes += message_bytes(message);
    constexpr int64_t kMaxSteps = 200'000'000, kMaxBytes = 500'000'000;
    return {.steps = std::min(1'000'000 + 1000 * bytes, kMaxSteps),
            .bytes = std::min(16'000'000 + 1000 * bytes, kMaxBytes)};
}

// *value is left alone if there is no text.
static Status read_value(jinja::Context& c, const std::string& text, const char* name, jinja::Kind kind,
                         Value* value) {
    if (text.empty()) return {};
    Json json;
    TRY(parse_json(text, name, &json));
    *value = jinja::from_json(c, json);
    return value->kind == kind ? Status{} : fail("%s has the wrong type", name);
}

static Status set_variables(jinja::Context& c, const Rendering& r, const TemplateSkills& skills,
                            Value* variables) {
    const auto set = [&](std::string_view name, const Value& value) {
        set_entry(c, variables, string_value(name), value);
    };
    const auto suggest = [&](std::string_view name, const Value& value) {
        if (!find_entry(c, entries(*variables), string_value(name))) set(name, value);
    };
    Value tools = jinja::kNone;
    TRY(read_value(c, r.request.template_kwargs, "chat_template_kwargs", jinja::Kind::dict, variables));
    if (offers_tools(r.request)) TRY(read_value(c, r.request.tools, "tools", jinja::Kind::list, &tools));
    for (const auto& [name, token_text] : r.format.templates->special_tokens)
        set(name, string_value(token_text));
    set("messages", template_messages(c, skills, r, tools));
    set("tools", skills.tools ? tools : jinja::kNone);
    set("add_generation_prompt", jinja::boolean_value(r.opens_turn));
    suggest("documents", jinja::kNone);
    // Without markers of reasoning, a template's `thinking` may mean something else, as Granite's does.
    suggest("enable_thinking", jinja::boolean_value(r.thinking));
    for (const char* name : {"enable_thinking", "thinking"})
        if (r.format.can_think) set(name, jinja::boolean_value(r.thinking));
    if (!r.effort.empty()) suggest("reasoning_effort", string_value(r.effort));
    if (r.format.templates->switches_by_effort)
        suggest("reasoning_effort", string_value(r.thinking ? "high" : kNoThinkEffort));
    if (!r.request.clear_thinking) return {};
    set("clear_thinking", jinja::boolean_value(*r.request.clear_thinking));
    suggest("preserve_thinking", jinja::boolean_value(!*r.request.clear_thinking));  // Qwen's name
    return {};
}

Status run_template(const Rendering& r, MarkedText* output) {
    const ChatTemplates& templates = *r.format.templates;
    const ChatTemplate& chosen = offers_tools(r.request) ? templates.with_tools : templates.standard;
    jinja::Context c = {.left = limits_for(r), .now = templates.now};
    Value variables = jinja::kEmptyDict;
    TRY(set_variables(c, r, chosen.skills, &variables));
    const Value text = jinja::render(c, chosen.program, variables);
    // Only the file's name, since a server's clients read this.
    if (!c.status.ok())
        return fail("the chat template in %s fails at %s", chosen.path.c_str() + chosen.path.rfind('/') + 1,
                    c.status.message.c_str());
    const std::span<const jinja::Mark> given = marks(text);
    output->text = view(text);
    output->marks.assign(given.begin(), given.end());
    output->marks.resize(text.size, text.mark);
    return {};
}

// As in transformers, a template that trims the message trims the prefill.
static Status cut_at_prefill(MarkedText& output) {
    const size_t end = std::ranges::find(output.marks, kPrefillEnd) - output.marks.begin();
    if (end == output.text.size())
        return fail("the last message cannot be continued, since the chat template leaves it out");
    const size_t after = std::find_if(output.marks.begin() + int64_t(end), output.marks.end(),
                                      [](jinja::Mark mark) { return mark != kPrefillEnd; }) -
                         output.marks.begin();
    const bool keeps_spaces = output.text[after - 1] == ' ';
    output.text.resize(keeps_spaces ? end : trim_end(std::string_view(output.text).substr(0, end)).size());
    output.marks.resize(output.text.size());
    return {};
}

static ReplyStart reply_start(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
    while (!ids.empty() && trim_spaces(token_bytes(tokenizer, ids.back())).empty())
        ids = ids.first(ids.size() - 1);
    if (!ids.empty() && ids.back() == find_control(tokenizer, "<think>")) return ReplyStart::reasoning;
    return !ids.empty() && ids.back() == find_control(tokenizer, "</think>") ? ReplyStart::content
                                                                             : ReplyStart::undecided;
}

// Counts the leading tokens that the text from `offset` on cannot change. An ordinary token that ends right
// there could still merge with what follows.
static int64_t tokens_before(const Tokenizer& tokenizer, std::span<const int32_t> ids, size_t offset) {
    size_t count = 0;
    for (size_t end = 0; count < ids.size(); count++) {
        end += token_bytes(tokenizer, ids[count]).size();
        if (end > offset || (end == offset && !is_control(tokenizer, ids[count]))) break;
    }
    return int64_t(count);
}

static Status render_whole(PromptWriter& w, const Rendering& r) {
    MarkedText output;
    TRY(run_template(r, &output));
    if (r.prefill != Prefill::none) TRY(cut_at_prefill(output));
    Prompt& prompt = w.prompt;
    TRY(encode(
        w.tokenizer, output.text, &prompt.ids,
        {.controls = true, .text_only = output.marks, .replace_unknown = true, .max_ids = w.max_tokens}));
    const size_t question = std::ranges::find(output.marks, kFirstQuestion) - output.marks.begin();
    if (question < output.marks.size()) prompt.system_end = tokens_before(w.tokenizer, prompt.ids, question);
    prompt.text = std::move(output.text);
    w.encoded_bytes = prompt.text.size();
    if (!r.opens_turn) return {};
    prompt.turns_end =
        std::max<int64_t>(0, std::ssize(prompt.ids) - r.format.templates->opening_tokens[r.thinking]);
    if (r.format.can_think) prompt.reply_start = reply_start(w.tokenizer, prompt.ids);
    return {};
}

static std::string last_bytes(std::string_view text, int64_t most) {
    size_t start = text.size() - std::min<size_t>(text.size(), most);
    while (start < text.size() && (text[start] & 0xC0) == 0x80) start++;
    return std::string(text.substr(start));
}

// About the last `bytes` of a conversation; nothing if it has no more than that.
static std::vector<Message> last_messages(std::span<const Message> messages, int64_t bytes) {
    size_t first = messages.size();
    for (; first > 0 && message_bytes(messages[first - 1]) <= bytes; first--)
        bytes -= message_bytes(messages[first - 1]);
    if (first == 0) return {};
    const Message& cut = messages[first - 1];
    std::vector<Message> tail = {
        {cut.role, {last_bytes(joined_content(cut), bytes)}, last_bytes(cut.reasoning, bytes)}};
    tail.insert(tail.end(), messages.begin() + int64_t(first), messages.end());
    return tail;
}

// Running a template takes several times the memory of its text. So if a conversation looks far over the
// token limit, only its tail is rendered at first. If the tail alone exceeds the limit, its ids are returned,
// which is enough to refuse the request.
Status render_template(PromptWriter& w, const Rendering& r) {
    constexpr int64_t kBytesPerToken = 8;
    constexpr int64_t kSpareTokens = 4096;  // for a default system message, which only the end may get
    if (w.max_tokens > INT32_MAX) return render_whole(w, r);
    PromptWriter trial = {.tokenizer = w.tokenizer, .max_tokens = w.max_tokens + kSpareTokens};
    const std::vector<Message> tail = last_messages(r.messages, kBytesPerToken * trial.max_tokens);
    Rendering shortened = r;
    shortened.messages = tail;
    const Status tried = tail.empty() ? Status{} : render_whole(trial, shortened);
    if (!tried.ok() || std::ssize(trial.prompt.ids) <= trial.max_tokens) return render_whole(w, r);
    w.prompt.ids = std::move(trial.prompt.ids);
    return {};
}

}  // namespace spillway
