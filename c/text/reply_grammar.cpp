#include "text/reply_grammar.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "text/tool_json.h"

namespace spillway {

namespace {

using Text = const std::string&;

// Every function here gives an expression. Those that need a name of their own are added to `rules`.
struct Writer {
    const Tokenizer& tokenizer;
    CallFormat calls;
    std::string rules = "TEXT: /(?s:.*)/\n";
    int64_t named = 0;
    Status status = {};
};

}  // namespace

static bool is_deepseek(const Writer& w) {
    return w.calls == CallFormat::deepseek_v32 || w.calls == CallFormat::deepseek_v4 ||
           w.calls == CallFormat::deepseek_v41;
}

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

static std::string dsml_literal(const Writer& w, Text text) { return literal(dsml_spelling(w.calls, text)); }

static std::string dsml_end(const Writer& w, Text text) {
    return token(w, "｜DSML｜") + dsml_literal(w, text);
}

// `key` and `value` are expressions. So is `type`, in the formats that state one.
static std::string tagged_argument(Writer& w, Text key, Text type, Text value, bool is_text) {
    if (w.calls == CallFormat::kimi_k3)
        return open_tag(w, named(w, "HEAD",
                                 literal("argument key=\"") + key + literal("\" type=\"") + type +
                                     literal("\""))) +
               value + close_tag(w, "argument");
    if (has_glm_calls(w.calls))
        return token(w, "<arg_key>") + key + token(w, "</arg_key>") + token(w, "<arg_value>") + value +
               token(w, "</arg_value>");
    // A text and the tag after it form one lexeme; otherwise the greedy lexer would take the tag as more
    // text.
    if (w.calls == CallFormat::qwen_xml) {
        const std::string closed = value + literal("\n</parameter>\n"), rule = strf("text_%ld", w.named++);
        if (is_text) w.rules += rule + "[lazy]: " + closed + '\n';
        return literal("<parameter=") + key + literal(">\n") + (is_text ? rule : closed);
    }
    const std::string head =
        dsml_literal(w, "parameter name=\"") + key + literal("\" string=\"") + type + literal("\">");
    const std::string closed = is_text ? named(w, "VALUE", value + literal("</")) : value + literal("</");
    return literal("<") + token(w, "｜DSML｜") + named(w, "HEAD", head) + closed +
           dsml_end(w, "parameter>\n");
}

static std::string argument(Writer& w, Text key, const Variant& variant) {
    const bool is_string = variant.type == "string", is_kimi = w.calls == CallFormat::kimi_k3;
    const std::string value = is_string ? raw_string(w, key, variant.schema) : json_value(w, variant.schema);
    const std::string type = is_kimi ? variant.type : is_string ? "true" : "false";
    return tagged_argument(w, literal(is_kimi ? escape_attribute(key) : key), literal(type), value,
                           is_string);
}

static std::string free_arguments(Writer& w) {
    return "(" + tagged_argument(w, R"( /[^"<>\n]{1,200}/ )", " /[a-z]{4,7}/ ", " TEXT ", true) + ")*";
}

// A strict tool's arguments come in the order of its schema, and no others are allowed.
static std::string arguments(Writer& w, const Tool& tool) {
    if (!tool.strict) return free_arguments(w);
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

static std::string json_call(Writer& w, const Tool& tool) {
    const char* key = w.calls == CallFormat::llama3 ? "parameters" : "arguments";
    return literal(strf(R"({"name": %s, "%s": )", dump_json(tool.name).c_str(), key)) +
           json_value(w, tool.strict ? tool.schema : R"({"type": "object"})") + literal("}");
}

// From just after the call's first marker.
static std::string call(Writer& w, const Tool& tool) {
    if (w.calls == CallFormat::kimi_k3)
        return literal("call tool=\"" + escape_attribute(tool.name) + "\" index=\"") + R"(/[1-9][0-9]?"/)" +
               token(w, "<|sep|>") + arguments(w, tool) + close_tag(w, "call");
    if (has_glm_calls(w.calls)) return literal(tool.name) + arguments(w, tool) + token(w, "</tool_call>");
    if (is_deepseek(w))
        return dsml_literal(w, "invoke name=\"" + tool.name + "\">\n") + arguments(w, tool) +
               any_of({literal("</"), literal("\n</")}) + dsml_end(w, "invoke>\n");
    if (w.calls == CallFormat::qwen_xml)
        return literal("\n<function=" + tool.name + ">\n") + arguments(w, tool) + literal("</function>\n") +
               token(w, "</tool_call>");
    if (w.calls != CallFormat::hermes) return json_call(w, tool);
    return literal("\n") + json_call(w, tool) + literal("\n") + token(w, "</tool_call>");
}

// Free text if `prose`, and then the marker that opens the calls.
static std::string up_to_marker(Writer& w, Text marker, bool prose) {
    if (!prose) return token(w, marker);
    if (find_control(w.tokenizer, marker) != kNoToken) return " TEXT " + token(w, marker);
    w.rules += "until_call[lazy]: TEXT" + literal(marker) + '\n';
    return " until_call ";
}

// One call or more, after free text if `prose`.
static std::string calls(Writer& w, const ReplyRules& rules, std::span<const Tool> tools, bool prose) {
    std::vector<std::string> choices;
    choices.reserve(tools.size());
    for (const Tool& tool : tools) choices.push_back(call(w, tool));
    const std::string one = named(w, "call", any_of(choices)), text = prose ? " TEXT " : "";
    const auto series = [&](Text between) {
        return rules.is_single_call ? one : one + "(" + between + one + ")*";
    };
    if (w.calls == CallFormat::kimi_k3)
        return text + close_tag(w, "response") + open_tag(w, literal("tools")) + token(w, "<|open|>") +
               series(token(w, "<|open|>")) + close_tag(w, "tools");
    if (is_deepseek(w)) {
        const std::string open = literal("<") + token(w, "｜DSML｜");
        return (prose ? text : literal("\n\n<")) + dsml_end(w, "tool_calls>\n") + open + series(open) +
               literal("</") + dsml_end(w, "tool_calls>");
    }
    if (w.calls == CallFormat::hy4)
        return up_to_marker(w, "<tool_calls>", prose) + token(w, "<tool_call>") +
               series(token(w, "<tool_call>")) + token(w, "</tool_calls>");
    if (w.calls == CallFormat::llama3) {  // only the tag can tell a call from an answer in JSON
        const bool is_json = rules.request.response_format != ResponseFormat::text;
        const bool has_tag = find_control(w.tokenizer, "<|python_tag|>") != kNoToken;
        return (is_json ? token(w, "<|python_tag|>") : has_tag ? token(w, "<|python_tag|>") + "?" : "") + one;
    }
    if (w.calls == CallFormat::granite)
        return up_to_marker(w, "<|tool_call|>", prose) + literal("[") + series(literal(", ")) + literal("]");
    const std::string between = w.calls == CallFormat::glm ? "" : literal("\n");
    return up_to_marker(w, "<tool_call>", prose) + series(between + token(w, "<tool_call>"));
}

static std::string reasoning(const Writer& w, const ReplyRules& rules) {
    const ReplyStart start = rules.prompt.reply_start;
    if (start == ReplyStart::content) return "";
    if (w.calls == CallFormat::kimi_k3)
        return " TEXT " + close_tag(w, "think") + open_tag(w, literal("response"));
    const std::string thought =
        " TEXT " + token(w, "</think>") + (rules.format.pads_think ? literal("\n\n") : "");
    return start == ReplyStart::reasoning ? thought : "(" + token(w, "<think>") + thought + ")?";
}

static std::string answer(Writer& w, const ChatRequest& request) {
    if (request.response_format == ResponseFormat::json_schema) return json_value(w, request.response_schema);
    if (request.response_format == ResponseFormat::json_object) return json_value(w, R"({"type": "object"})");
    // In Llama 3, whatever begins with {"n is left to the calls.
    return w.calls == CallFormat::llama3 ? R"( /(?s:\s*([^{\s]|\{[^"]|\{"[^n]).*)/ )" : " TEXT ";
}

// Holds the strict ones of `tools` to their schemas. Fails if the library cannot compile the result.
static Status write_grammar(const Grammars& grammars, const ReplyRules& rules, std::span<const Tool> tools,
                            std::string* lark) {
    Writer w = {rules.tokenizer, rules.format.calls};
    const bool is_kimi = w.calls == CallFormat::kimi_k3;
    const bool must_call = rules.request.tool_choice == ToolChoice::required;
    const bool is_json = rules.request.response_format != ResponseFormat::text;
    std::vector<std::string> choices;
    if (!must_call) choices.push_back(answer(w, rules.request) + (is_kimi ? close_tag(w, "response") : ""));
    if (!tools.empty() && w.calls != CallFormat::none)
        choices.push_back(calls(w, rules, tools, !must_call && !is_json));
    TRY(w.status);
    *lark = "start: " + reasoning(w, rules) + any_of(choices) + (is_kimi ? close_tag(w, "message") : "") +
            '\n' + w.rules;
    Matcher matcher;
    return matcher_open(grammars, *lark, &matcher);
}

Status callable_tools(const ChatRequest& request, std::vector<Tool>* tools) {
    TRY(read_tools(request.tools, tools));
    if (request.tool_choice == ToolChoice::none) tools->clear();
    if (!request.required_tool.empty())
        std::erase_if(*tools, [&](const Tool& tool) { return tool.name != request.required_tool; });
    if (request.tool_choice == ToolChoice::required && tools->empty())
        return fail("tool_choice asks for a tool that is not among the functions in tools");
    return {};
}

const char* grammar_source(const ReplyRules& rules) {
    if (rules.request.tool_choice == ToolChoice::required) return "tool_choice";
    if (rules.request.response_format != ResponseFormat::text) return "response_format";
    return std::ranges::any_of(rules.tools, &Tool::strict) ? "tools with strict" : nullptr;
}

Status reply_grammar(const Grammars& grammars, const ReplyRules& rules, std::string* lark) {
    const bool must_call = rules.request.tool_choice == ToolChoice::required;
    std::vector<Tool> tools(rules.tools.begin(), rules.tools.end());
    for (Tool& tool : tools) tool.strict |= must_call;
    if (rules.format.calls == CallFormat::none && std::ranges::any_of(tools, &Tool::strict))
        return fail("this model's chat template writes tool calls in an unknown format");
    if (write_grammar(grammars, rules, tools, lark).ok()) return {};

    if (!must_call) TRY(write_grammar(grammars, rules, {}, lark));
    for (size_t i = 0; i < tools.size(); i++) {
        const Status status =
            tools[i].strict ? write_grammar(grammars, rules, {&tools[i], 1}, lark) : Status{};
        if (status.ok()) continue;
        if (rules.tools[i].strict)
            return fail("the strict tool %.80s: %s", tools[i].name.c_str(), status.message.c_str());
        tools[i].schema = schema_of_types(tools[i]);
    }
    if (write_grammar(grammars, rules, tools, lark).ok()) return {};
    return write_grammar(grammars, rules, rules.tools, lark);
}

}  // namespace spillway
