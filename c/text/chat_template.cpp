#include "text/chat_template.h"

#include <algorithm>
#include <clocale>
#include <ctime>
#include <optional>

#include "base/file.h"
#include "base/text_file.h"
#include "text/json_list.h"

namespace spillway {

namespace {

// A template, without the differences of layout between its copies.
struct Template {
    std::string code;                   // no spaces or comments; literals unescaped, in single quotes
    std::vector<std::string> literals;  // in order
};

}  // namespace

static std::string take_literal(std::string_view* source) {
    const char quote = source->front();
    std::string literal;
    size_t at = 1;
    for (; at < source->size() && (*source)[at] != quote; at++) {
        const bool escaped = (*source)[at] == '\\' && at + 1 < source->size();
        const char c = (*source)[escaped ? ++at : at];
        literal += escaped && c == 'n' ? '\n' : escaped && c == 't' ? '\t' : c;
    }
    source->remove_prefix(std::min(at + 1, source->size()));
    return literal;
}

static std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
    std::string replaced;
    for (size_t at; (at = text.find(from)) != text.npos; text.remove_prefix(at + from.size()))
        replaced.append(text.substr(0, at)).append(to);
    return replaced.append(text);
}

static Template simplify(std::string_view source) {
    Template t;
    while (!source.empty()) {
        if (source.starts_with("{#")) {
            source.remove_prefix(std::min(source.find("#}"), source.size() - 2) + 2);
        } else if (source[0] == '\'' || source[0] == '"') {
            t.literals.push_back(take_literal(&source));
            t.code += '\'' + t.literals.back() + '\'';
        } else {
            if (uint8_t(source[0]) > ' ') t.code += source[0];
            source.remove_prefix(1);
        }
    }
    constexpr std::string_view kSynonyms[][2] = {{"['role']", ".role"},
                                                 {"['content']", ".content"},
                                                 {"message.content", "content"},
                                                 {"'+'", ""},
                                                 {"{%-", "{%"},
                                                 {"-%}", "%}"},
                                                 {"{{-", "{{"},
                                                 {"-}}", "}}"}};
    for (const auto& [from, to] : kSynonyms) t.code = replace_all(t.code, from, to);
    return t;
}

static bool says(const Template& t, std::string_view phrase) { return t.code.find(phrase) != t.code.npos; }

static bool says_any(const Template& t, std::initializer_list<std::string_view> phrases) {
    return std::any_of(phrases.begin(), phrases.end(), [&](std::string_view p) { return says(t, p); });
}

// In English, whatever the user's locale.
static std::string today(const char* layout) {
    const time_t now = time(nullptr);
    tm local = {};
    localtime_r(&now, &local);
    const locale_t english = newlocale(LC_ALL_MASK, "C", nullptr);
    char date[64];
    const size_t bytes = strftime_l(date, sizeof date, layout, &local, english);
    freelocale(english);
    return {date, bytes};
}

static std::optional<ChatFormat> as_chatml(const Template& t) {
    // Many templates build on ChatML's turns; these words show that one adds something of its own.
    if (!says(t, "{{'<|im_start|>'+message.role+'\n'+content+'<|im_end|>\n'}}") ||
        says_any(t, {"bos_token", "eos_token", "system_message", "system_prompt", "strftime_now", "|trim"}))
        return {};

    const std::string opens = "{%ifadd_generation_prompt%}{{'<|im_start|>assistant\n";
    if (says(t, "loop.index0>ns.last_query_index")) {
        if (says(t, opens + "'}}{%ifenable_thinkingisdefinedandenable_thinkingisfalse%}"
                            "{{'<think>\n\n</think>\n\n'}}{%endif%}{%endif%}"))
            return ChatFormat{.style = ChatStyle::qwen3, .can_think = true};
        if (says(t, opens + "<think>\n'}}{%endif%}"))
            return ChatFormat{.style = ChatStyle::qwen3_thinking, .can_think = true};
    }
    if (says(t, "think") || !says(t, opens + "'}}{%endif%}")) return {};

    constexpr std::string_view kStart = "<|im_start|>system\n", kEnd = "<|im_end|>\n";
    ChatFormat format = {.style = ChatStyle::chatml};
    for (const std::string& literal : t.literals) {
        if (!literal.starts_with(kStart) || literal == kStart) continue;
        if (!literal.ends_with(kEnd)) return {};
        format.default_system = literal.substr(kStart.size(), literal.size() - kStart.size() - kEnd.size());
    }
    return format;
}

static std::optional<ChatFormat> as_llama3(const Template& t) {
    if (!says(t, "'<|start_header_id|>'+message.role+'<|end_header_id|>\n\n'+content|trim+'<|eot_id|>'") ||
        !says(t, "bos_token") || says(t, "think"))
        return {};
    if (!says(t, "system")) return ChatFormat{.style = ChatStyle::llama3};

    if (!says(t, "{{'Cutting Knowledge Date: December 2023\n'}}{{'Today Date: '+date_string+'\n\n'}}") ||
        !says(t, "date_string='26 Jul 2024'") || !says(t, "system_message=''"))
        return {};
    const std::string date = says(t, "strftime_now('%d %b %Y')") ? today("%d %b %Y") : "26 Jul 2024";
    return ChatFormat{.style = ChatStyle::llama3,
                      .system_header = "Cutting Knowledge Date: December 2023\nToday Date: " + date + "\n\n"};
}

static std::optional<ChatFormat> as_granite(const Template& t) {
    constexpr const char* kDateLayout = "%B %d, %Y";
    const std::string last_sentence = " You are a helpful AI assistant.";
    if (!says(t, "'<|start_of_role|>'+message.role+'<|end_of_role|>'+content+'<|end_of_text|>\n'") ||
        !says(t, strf("'+strftime_now('%s')+'", kDateLayout)) ||
        !says(t, "{%else%}{%setsystem_message=system_message+'" + last_sentence + "'%}"))
        return {};
    // The sentences around the date differ between releases.
    for (size_t i = 1; i + 1 < t.literals.size(); i++)
        if (t.literals[i] == kDateLayout)
            return ChatFormat{
                .style = ChatStyle::granite,
                .default_system = t.literals[i - 1] + today(kDateLayout) + t.literals[i + 1] + last_sentence};
    return {};
}

// The field is one template, or a list of named ones.
static Status read_config_template(const std::string& path, std::string* source) {
    Json config;
    TRY(read_json(path, &config));
    Status status;
    const Fields f = fields_of(config, path, &status);
    if (has(f, "chat_template") && config["chat_template"].is_array()) {
        for (const Fields& named : objects(f, "chat_template"))
            if (text(named, "name") == "default") *source = text(named, "template");
    } else {
        *source = text(f, "chat_template", "");
    }
    return status;
}

static Status read_template(const std::string& folder, std::string* path, std::string* source) {
    *path = folder + "/chat_template.jinja";
    if (path_exists(*path)) {
        TRY(read_text_file(*path, source));
    } else {
        *path = folder + "/tokenizer_config.json";
        if (path_exists(*path)) TRY(read_config_template(*path, source));
    }
    if (source->empty())
        return fail(
            "%s has no chat template in chat_template.jinja or tokenizer_config.json; "
            "use the model's instruction-tuned release",
            folder.c_str());
    return {};
}

// GLM 5.2 and 5.3 have the same config.json; only words in their templates tell the versions apart.
Status recognise_glm_template(const std::string& folder, ChatFormat* format) {
    std::string path, source;
    TRY(read_template(folder, &path, &source));
    const auto holds = [&](const char* words) { return source.find(words) != source.npos; };
    if (!holds("[gMASK]"))
        return fail("%s holds an unknown chat template; those of GLM-5 to 5.3 are supported", path.c_str());
    *format = {.style = holds("tool_to_json") ? ChatStyle::glm51 : ChatStyle::glm5, .can_think = true};
    if (holds("Reasoning Effort"))
        format->style = holds("enable_thinking") ? ChatStyle::glm52 : ChatStyle::glm53;
    return {};
}

Status recognise_chat_template(const std::string& folder, ChatFormat* format) {
    std::string path, source;
    TRY(read_template(folder, &path, &source));
    const Template t = simplify(source);
    for (const auto recognise : {as_chatml, as_llama3, as_granite}) {
        if (std::optional<ChatFormat> found = recognise(t)) {
            *format = std::move(*found);
            return {};
        }
    }
    return fail(
        "%s holds an unknown chat template; those of ChatML, Qwen3, Llama 3 and Granite 3.1 to 3.3 "
        "are supported",
        path.c_str());
}

}  // namespace spillway
