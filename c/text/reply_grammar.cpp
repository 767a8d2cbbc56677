#include "text/reply_grammar.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "text/tool_schema.h"

namespace spillway {

namespace {

using Text = const std::string&;

// Every function here gives an expression. Those that need a name of their own are added to `rules`.
struct Writer {
    const Tokenizer& tokenizer;
    ChatStyle style;
    std::string rules = "TEXT: /(?s:.*)/\n";
    int64_t named = 0;
    Status status = {};
};

}  // namespace

static std::string literal(Text text) { return ' ' + dump_json(text) + ' '; }

// A control token, or its text where the tokenizer has none.
static std::string token(const Writer& w, Text token_text) {
    const int32_t id = find_control(w.tokenizer, token_text);
    return id == kNoToken ? literal(token_text) : strf(" <[%d]> ", id);
}

static std::string any_of(const std::vector<std::string>& choices) {
    std::string joined;
    for (Text choice : choices) joined += (joined.empty() ? "" : " | ") + choice;
    return " (" + joined + ") ";
}

// Lark takes a name in capitals for one regular expression, and any other for a rule.
static std::string named(Writer& w, const char* stem, Text expression) {
    const std::string name = strf("%s_%ld", stem, w.named++);
    w.rules += name + ": " + expression + '\n';
    return ' ' + name + ' ';
}

// On one line: free spacing would let a model write blanks for ever.
static std::string json_value(Writer& w, Text schema) {
    Json spaced = Json::parse(schema);
    spaced["x-guidance"] = {
        {"whitespace_flexible", false}, {"item_separator", ", ?"}, {"key_separator", ": ?"}};
    return named(w, "json", "%json " + dump_json(spaced));
}

// A schema's pattern may match anywhere, unless it is anchored.
static std::string pattern_regex(std::string_view pattern) {
    const bool from_start = pattern.starts_with('^'),
               to_end = pattern.ends_with('$') && !pattern.ends_with("\\$");
    pattern = pattern.substr(from_start, pattern.size() - from_start - to_end);
    std::string regex;
    bool escaped = false;
    for (const char c : pattern) {
        if ((c == '/' || c == '\n') && !escaped) regex += '\\';
        regex += c == '\n' ? 'n' : c;
        escaped = c == '\\' && !escaped;
    }
    return std::string(from_start ? "/(" : "/(?s:.*)(") + regex + (to_end ? ")/" : ")(?s:.*)/");
}

// A string without quotes or escapes.
static std::string raw_string(Writer& w, Text key, Text schema) {
    const Json json = Json::parse(schema);
    const Fields f = {&json, "the argument " + key.substr(0, 80) + ": ", &w.status};
    for (const char* keyword : {"allOf", "not", "if"})
        expect(f, !has(f, keyword), keyword, "cannot be enforced");
    std::string all = "TEXT";
    if (has(f, "minLength") || has(f, "maxLength")) {
        const std::string most =
            has(f, "maxLength") ? std::to_string(integer(f, "maxLength", 0, INT32_MAX)) : "";
        all = strf("/(?s:.){%ld,%s}/", integer(f, "minLength", 0, INT32_MAX, 0), most.c_str());
    }
    if (has(f, "pattern")) all += " & " + pattern_regex(text(f, "pattern"));
    std::vector<std::string> values = texts(f, "enum");
    for (std::string& value : values) value = literal(value);
    if (!values.empty()) all += " & " + any_of(values);
    return all == "TEXT" ? " TEXT " : named(w, "STRING", all);
}

static std::string open_tag(const Writer& w, Text expression) {
    return token(w, "<|open|>") + expression + token(w, "<|sep|>");
}

static std::string close_tag(const Writer& w, Text name) {
    return token(w, "<|close|>") + literal(name) + token(w, "<|sep|>");
}

static std::string dsml(const Writer& w, Text before, Text after) {
    return literal(before) + token(w, "｜DSML｜") + literal(after);
}

static std::string argument(Writer& w, Text key, const Variant& variant) {
    const bool is_string = variant.type == "string";
    const std::string value = is_string ? raw_string(w, key, variant.schema) : json_value(w, variant.schema);
    if (w.style == ChatStyle::kimi_k3)
        return open_tag(w, literal("argument key=\"" + escape_attribute(key) + "\" type=\"" + variant.type +
                                   '"')) +
               value + close_tag(w, "argument");
    if (is_glm(w.style))
        return token(w, "<arg_key>") + literal(key) + token(w, "</arg_key>") + token(w, "<arg_value>") +
               value + token(w, "</arg_value>");
    // The value and the "</" after it are one expression, as a lexer would take both for the value.
    const std::string closed = is_string ? named(w, "VALUE", value + literal("</")) : value + literal("</");
    return dsml(w, "<",
                "parameter name=\"" + key + (is_string ? R"(" string="true">)" : R"(" string="false">)")) +
           closed + token(w, "｜DSML｜") + literal("parameter>\n");
}

// In the order of the schema, and no others.
static std::string arguments(Writer& w, const Tool& tool) {
    std::vector<Parameter> parameters;
    if (w.status.ok() && w.rules.size() > kMaxExpandedBytes)
        w.status = fail("the tools' branches are too large");
    if (w.status.ok()) w.status = read_parameters(tool, &parameters);
    std::string all;
    for (const Parameter& parameter : parameters) {
        std::vector<std::string> choices;
        for (const Variant& variant : parameter.variants)
            choices.push_back(argument(w, parameter.key, variant));
        if (!choices.empty()) all += any_of(choices) + (parameter.required ? "" : "?");
        if (choices.empty() && parameter.required && w.status.ok())
            w.status = fail("no value fits the argument %.80s", parameter.key.c_str());
    }
    return all;
}

// From just after the call's first marker.
static std::string call(Writer& w, const Tool& tool) {
    if (w.style == ChatStyle::kimi_k3)
        return literal("call tool=\"" + escape_attribute(tool.name) + "\" index=\"") + R"(/[1-9][0-9]?"/)" +
               token(w, "<|sep|>") + arguments(w, tool) + close_tag(w, "call");
    if (is_glm(w.style)) return literal(tool.name) + arguments(w, tool) + token(w, "</tool_call>");
    if (is_deepseek(w.style))
        return literal("invoke name=\"" + tool.name + "\">\n") + arguments(w, tool) +
               any_of({literal("</"), literal("\n</")}) + token(w, "｜DSML｜") + literal("invoke>\n");
    return literal("\n{\"name\": " + dump_json(tool.name) + ", \"arguments\": ") +
           json_value(w, tool.schema) + literal("}\n") + token(w, "</tool_call>");
}

// One call or more, after free text if `prose`.
static std::string calls(Writer& w, const std::vector<Tool>& tools, bool prose) {
    std::vector<std::string> choices;
    choices.reserve(tools.size());
    for (const Tool& tool : tools) choices.push_back(call(w, tool));
    const std::string one = named(w, "call", any_of(choices)), text = prose ? " TEXT " : "";
    if (w.style == ChatStyle::kimi_k3)
        return text + close_tag(w, "response") + open_tag(w, literal("tools")) + "(" + token(w, "<|open|>") +
               one + ")+" + close_tag(w, "tools");
    if (is_deepseek(w.style)) {
        const std::string block = w.style == ChatStyle::deepseek_v32 ? "function_calls>" : "tool_calls>";
        return (prose ? text : literal("\n\n<")) + token(w, "｜DSML｜") + literal(block + "\n") + "(" +
               literal("<") + token(w, "｜DSML｜") + one + ")+" + dsml(w, "</", block);
    }
    const std::string open = token(w, "<tool_call>"), between = is_glm(w.style) ? "" : literal("\n");
    const bool is_spelled = prose && find_control(w.tokenizer, "<tool_call>") == kNoToken;
    if (is_spelled) w.rules += "until_call[lazy]: TEXT" + open + '\n';
    return (is_spelled ? "until_call" : text + open) + one + "(" + between + open + one + ")*";
}

static std::string reasoning(const Writer& w, bool thinking) {
    const std::string thought = " TEXT " + token(w, "</think>");
    if (w.style == ChatStyle::qwen3_thinking) return thought + literal("\n\n");
    if (!thinking) return "";
    if (w.style == ChatStyle::kimi_k3)
        return " TEXT " + close_tag(w, "think") + open_tag(w, literal("response"));
    if (w.style == ChatStyle::qwen3) return "(" + token(w, "<think>") + thought + literal("\n\n") + ")?";
    return is_glm(w.style) || is_deepseek(w.style) ? thought : "";
}

static Status callable_tools(const ChatRequest& request, std::vector<Tool>* tools) {
    TRY(read_tools(request.tools, tools));
    if (request.tool_choice == ToolChoice::none) tools->clear();
    if (!request.required_tool.empty())
        std::erase_if(*tools, [&](const Tool& tool) { return tool.name != request.required_tool; });
    if (request.tool_choice == ToolChoice::required && tools->empty())
        return fail("tool_choice asks for a tool that is not in tools");
    return {};
}

Status reply_grammar(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request,
                     ReplyGrammar* grammar) {
    std::vector<Tool> tools;
    TRY(callable_tools(request, &tools));
    const bool must_call = request.tool_choice == ToolChoice::required;
    const bool is_json = request.response_format != ResponseFormat::text;
    *grammar = {};
    if (!must_call && !is_json && std::ranges::none_of(tools, &Tool::strict)) return {};
    grammar->source = must_call ? "tool_choice" : is_json ? "response_format" : "tools with strict";

    Writer w = {tokenizer, format.style};
    const bool is_kimi = format.style == ChatStyle::kimi_k3;
    std::vector<std::string> choices;
    if (!must_call) {
        const bool has_schema = request.response_format == ResponseFormat::json_schema;
        const std::string answer =
            is_json ? json_value(w, has_schema ? request.response_schema : R"({"type": "object"})")
                    : " TEXT ";
        choices.push_back(answer + (is_kimi ? close_tag(w, "response") : ""));
    }
    if (!tools.empty()) choices.push_back(calls(w, tools, !must_call && !is_json));
    if (!w.status.ok()) return fail("%s: %s", grammar->source.c_str(), w.status.message.c_str());
    grammar->lark = "start: " + reasoning(w, request.thinking) + any_of(choices) +
                    (is_kimi ? close_tag(w, "message") : "") + '\n' + w.rules;
    return {};
}

}  // namespace spillway
