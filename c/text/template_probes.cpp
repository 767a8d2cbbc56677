#include "text/template_probes.h"

#include <algorithm>

#include "base/unicode.h"
#include "text/effort.h"
#include "text/render.h"

namespace spillway {

constexpr const char* kProbeTools =
    R"([{"type":"function","function":{"name":"probe_tool","description":"Probes.","parameters":{"type":"object",)"
    R"("properties":{"key":{"type":"string","description":"A key."}},"required":["key"]}}}])";

static bool holds(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }
static std::string word_at(size_t position) { return strf("Probe%zuText", position); }

// Builds a probe with one message for each letter: s(ystem), u(ser), a(ssistant), t(ool), or 1 or 2 for an
// assistant's message with that many calls. Each message holds a unique word; with calls, the word is in the
// last call's arguments.
static ChatRequest conversation(std::string_view letters, bool with_tools) {
    ChatRequest request = {.tools = with_tools ? kProbeTools : ""};
    size_t results = 0;
    for (const char letter : letters) {
        const std::string word = word_at(request.messages.size());
        Message& message = request.messages.emplace_back();
        message.role = letter == 's'   ? "system"
                       : letter == 'u' ? "user"
                       : letter == 't' ? "tool"
                                       : "assistant";
        if (message.role == "assistant") message.reasoning = "Hm.";
        if (letter == 't') message.tool_call_id = strf("probe%04zu", results++);
        for (int i = 0; (letter == '1' || letter == '2') && i < letter - '0'; i++)
            message.tool_calls.push_back({strf("probe%04d", i), "probe_tool",
                                          strf(R"({"key":"%s"})", i + '1' == letter ? word.c_str() : "x")});
        if (message.tool_calls.empty()) message.content = {word};
    }
    return request;
}

// Empty if the template fails.
static std::string output_of(const ChatFormat& format, const ChatRequest& request) {
    MarkedText output;
    const Rendering rendering = {format, request, request.messages, request.thinking,
                                 request.reasoning_effort};
    return run_template(rendering, &output).ok() ? output.text : "";
}

static bool shows_all(const ChatFormat& format, std::string_view letters, bool with_tools) {
    const std::string text = output_of(format, conversation(letters, with_tools));
    size_t shown = 0;
    while (shown < letters.size() && holds(text, word_at(shown))) shown++;
    return shown == letters.size();
}

// Each probe is rendered with the skills that are known so far, so the same probe can give a different answer
// after a skill has been cleared.
static void learn_skills(const ChatFormat& format, bool with_tools, TemplateSkills* skills) {
    const auto shows = [&](std::string_view letters) { return shows_all(format, letters, with_tools); };
    const auto text = [&](std::string_view letters) {
        return output_of(format, conversation(letters, with_tools));
    };
    if (text("u").empty()) return;
    skills->first_system = shows("su");
    skills->repeated_roles = shows("uu") && shows("uaau");
    skills->late_system = shows("suasu") && shows("usa");
    skills->answer_first = shows("au") && text("au") != text("uu");
    skills->no_question = shows("s");

    skills->argument_objects = holds(text("u1t"), word_at(1));
    skills->calls = holds(text("u1t"), word_at(1));
    skills->argument_objects |= !skills->calls;
    skills->parallel_calls = holds(text("u2tt"), word_at(1));
    skills->results = holds(text("u1t"), word_at(2));
}

// What a template writes in the place of a system message that is not given.
static std::string default_system(const ChatFormat& format) {
    const std::string given =
        output_of(format, {.messages = {{"system", {word_at(1)}}, {"user", {word_at(0)}}}});
    const std::string absent = output_of(format, conversation("u", false));
    const size_t at = given.find(word_at(1));
    if (at == given.npos) return {};
    const std::string before = given.substr(0, at), after = given.substr(at + word_at(1).size());
    const bool fits =
        absent.size() > at + after.size() && absent.starts_with(before) && absent.ends_with(after);
    return fits ? absent.substr(at, absent.size() - at - after.size()) : "";
}

static CallFormat call_format(const ChatFormat& format, const Tokenizer& tokenizer, std::string_view source) {
    const std::string text = output_of(format, conversation("u1t", true));
    const auto has_tag = [&](std::string_view tag) { return holds(text, control_text(tokenizer, tag)); };
    if (holds(text, "｜DSML｜tool_calls")) return CallFormat::deepseek_v4;
    if (holds(text, "｜DSML｜ calls")) return CallFormat::deepseek_v41;
    if (holds(text, "｜DSML｜function_calls")) return CallFormat::deepseek_v32;
    if (holds(source, "<|tool_call|>") && !format.templates->with_tools.skills.calls)
        return CallFormat::granite;
    if (!has_tag("<tool_call>"))
        return holds(text, R"({"name": "probe_tool", "parameters": {)") ? CallFormat::llama3
                                                                        : CallFormat::none;
    if (has_tag("<arg_key>")) return has_tag("<tool_calls>") ? CallFormat::hy4 : CallFormat::glm;
    if (holds(text, "<function=")) return CallFormat::qwen_xml;
    return holds(text, R"("arguments")") ? CallFormat::hermes : CallFormat::none;
}

// If the template does not list tools, the list, the calls and the results are all written as text, in Qwen's
// format.
static void learn_tools(ChatFormat& format, const Tokenizer& tokenizer, std::string_view source) {
    ChatTemplates& templates = *format.templates;
    const std::string listing = output_of(format, conversation("u", true));
    if (!listing.empty() && !holds(listing, "probe_tool")) {
        templates.default_system = default_system(format);
        for (ChatTemplate* chosen : {&templates.standard, &templates.with_tools}) {
            TemplateSkills& skills = chosen->skills;
            if (chosen == &templates.with_tools || !skills.calls)
                skills.tools = skills.calls = skills.results = false;
        }
    }
    format.calls = call_format(format, tokenizer, source);
}

static bool names_level(std::string text, std::string_view level) {
    for (char& c : text) c = c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c >= 'a' && c <= 'z' ? c : ' ';
    return holds(' ' + text + ' ', ' ' + std::string(level) + ' ');
}

// Finds the effort levels that a template knows. A level counts if it renders differently from a nonsense
// word. The nonsense word's output stands for a level too: the one that it names, or else "low" and "high". A
// template that echoes any word gets low, medium and high.
static std::vector<std::string> own_efforts(const ChatFormat& format) {
    const auto text = [&](std::string_view effort) {
        ChatRequest request = conversation("u", false);
        request.reasoning_effort = effort;
        return output_of(format, request);
    };
    const std::string unknown = text("unknowable");
    if (names_level(unknown, "unknowable")) return {"low", "medium", "high"};
    const bool is_named =
        std::ranges::any_of(kEfforts, [&](std::string_view level) { return names_level(unknown, level); });
    std::vector<std::string> levels;
    bool matters = false;
    for (const std::string_view level : kEfforts) {
        const std::string written = text(level);
        const bool stands_for_it = is_named ? names_level(unknown, level) : level == "low" || level == "high";
        matters |= written != unknown;
        if (!written.empty() && (written != unknown || stands_for_it)) levels.emplace_back(level);
    }
    return matters ? levels : std::vector<std::string>();
}

static Prompt prompt_of(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request) {
    Prompt prompt;
    return chat_render(format, tokenizer, request, &prompt).ok() ? prompt : Prompt{};
}

static void learn_thinking(ChatFormat& format, const Tokenizer& tokenizer) {
    ChatRequest request = conversation("u", false);
    for (const bool thinking : {true, false}) {
        request.thinking = thinking;
        request.generation_prompt = false;
        const Prompt closed = prompt_of(format, tokenizer, request);
        request.generation_prompt = true;
        const Prompt open = prompt_of(format, tokenizer, request);
        format.templates->opening_tokens[thinking] =
            open.ids.end() - std::ranges::mismatch(open.ids, closed.ids).in1;
        format.must_think = !thinking && open.reply_start == ReplyStart::reasoning;
        format.pads_think |= open.text.ends_with("think>\n") || open.text.ends_with("think>\n\n") ||
                             open.reply_start == ReplyStart::undecided;
    }
    format.pads_think |= format.calls == CallFormat::hermes && !format.can_think;
    format.efforts = own_efforts(format);
}

// The control token that follows an answer; kNoToken if text does.
static int32_t end_of_answer(const ChatFormat& format, const Tokenizer& tokenizer) {
    const std::string text = output_of(format, conversation("uau", false));
    const size_t at = text.find(word_at(1));
    if (at == text.npos) return kNoToken;
    std::vector<int32_t> ids;
    const Status status = encode(tokenizer, trim_start(std::string_view(text).substr(at + word_at(1).size())),
                                 &ids, {.controls = true});
    return status.ok() && !ids.empty() && is_control(tokenizer, ids[0]) ? ids[0] : kNoToken;
}

static Status parse_template(const TemplateFile& file, ChatTemplate* parsed) {
    parsed->path = file.path;
    const Status status = jinja::parse(file.source, &parsed->program);
    return status.ok() ? status
                       : fail("%s has a chat template that is broken at %s", file.path.c_str(),
                              status.message.c_str());
}

// Fails at load, before the weights are read, if the template cannot render even one message.
static Status check_runs(const ChatFormat& format, const Tokenizer& tokenizer) {
    for (const bool with_tools : {false, true})
        if (!output_of(format, conversation("u", with_tools)).empty() ||
            !output_of(format, conversation("su", with_tools)).empty())
            return {};
    Prompt prompt;
    return chat_render(format, tokenizer, conversation("u", false), &prompt);
}

Status learn_template(const TemplateFiles& files, const Tokenizer& tokenizer, ChatFormat* format) {
    const TemplateFile& for_tools = files.tool_use.source.empty() ? files.standard : files.tool_use;
    *format = {.templates = ChatTemplates{.special_tokens = files.special_tokens, .now = time(nullptr)}};
    ChatTemplates& templates = *format->templates;
    TRY(parse_template(files.standard, &templates.standard));
    TRY(parse_template(for_tools, &templates.with_tools));
    format->can_think =
        find_control(tokenizer, "</think>") != kNoToken && holds(files.standard.source, "think");
    templates.switches_by_effort =
        holds(files.standard.source, kNoThinkEffort) && holds(files.standard.source, "reasoning_effort");
    TRY(check_runs(*format, tokenizer));
    learn_skills(*format, false, &templates.standard.skills);
    learn_skills(*format, true, &templates.with_tools.skills);
    learn_tools(*format, tokenizer, for_tools.source);
    learn_thinking(*format, tokenizer);
    if (const int32_t end = end_of_answer(*format, tokenizer); end != kNoToken) format->stop_ids = {end};
    return {};
}

}  // namespace spillway
