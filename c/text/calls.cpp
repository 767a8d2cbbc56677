#include "text/calls.h"

#include <algorithm>

#include "text/tool_json.h"
#include "text/tool_schema.h"
#include "text/unicode.h"

namespace spillway {

using View = std::string_view;

static std::string marker(View token_text) { return kMarkerByte + std::string(token_text); }

// A control token within a value is the text that it spells.
static std::string plain(View markup) {
    std::string text(markup);
    std::erase(text, kMarkerByte);
    return text;
}

// Moves *rest past `end`, and gives what preceded it. Nothing, with *rest untouched, if there is no `end`.
static std::optional<View> take_until(View* rest, View end) {
    const size_t at = rest->find(end);
    if (at == View::npos) return {};
    const View before = rest->substr(0, at);
    rest->remove_prefix(at + end.size());
    return before;
}

static std::string attribute(View attributes, const std::string& name) {
    if (!take_until(&attributes, " " + name + "=\"")) return {};
    return plain(take_until(&attributes, "\"").value_or(""));
}

// (call tool="f" index="1")(argument key="k" type="string")v(/argument), or (json type="object"){}(/json)
static std::optional<ToolCall> read_kimi_k3(View rest) {
    const std::string open = marker("<|open|>"), close = marker("<|close|>"), sep = marker("<|sep|>");
    const std::optional<View> head = take_until(&rest, open + "call") ? take_until(&rest, sep) : std::nullopt;
    if (!head) return {};
    const std::string name = unescape_attribute(attribute(*head, "tool"));
    std::vector<Argument> arguments;
    while (take_until(&rest, open)) {
        const std::optional<View> tag = take_until(&rest, sep), value = take_until(&rest, close);
        if (!tag || !value) return {};
        if (tag->starts_with("json"))
            return ToolCall{.name = name, .arguments = join_arguments(spell_arguments(plain(*value)))};
        arguments.push_back({unescape_attribute(attribute(*tag, "key")),
                             attribute(*tag, "type") == "string" ? "string" : "json", plain(*value)});
    }
    return ToolCall{.name = name, .arguments = join_arguments(arguments)};
}

// <｜DSML｜invoke name="f"><｜DSML｜parameter name="k" string="true">v</｜DSML｜parameter>
static std::optional<ToolCall> read_deepseek(View rest) {
    const std::string parameter = marker("｜DSML｜parameter");
    const std::optional<View> head =
        take_until(&rest, marker("｜DSML｜invoke")) ? take_until(&rest, ">") : std::nullopt;
    if (!head) return {};
    std::vector<Argument> arguments;
    while (take_until(&rest, parameter)) {
        const std::optional<View> tag = take_until(&rest, "\">"), value = take_until(&rest, "</" + parameter);
        if (!tag || !value) return {};
        const std::string attributes = std::string(*tag) + '"';
        arguments.push_back({attribute(attributes, "name"),
                             attribute(attributes, "string") == "false" ? "json" : "string", plain(*value)});
    }
    return ToolCall{.name = attribute(*head, "name"), .arguments = join_arguments(arguments)};
}

// <tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value>
static std::optional<ToolCall> read_glm(View rest, const std::string& tools) {
    if (!take_until(&rest, marker("<tool_call>"))) return {};
    const std::string name(trim_spaces(rest.substr(0, rest.find(kMarkerByte))));
    std::vector<Argument> arguments;
    while (take_until(&rest, marker("<arg_key>"))) {
        const std::optional<View> key = take_until(&rest, marker("</arg_key>"));
        const std::optional<View> value = take_until(&rest, marker("<arg_value>"))
                                              ? take_until(&rest, marker("</arg_value>"))
                                              : std::nullopt;
        if (!key || !value) return {};
        arguments.push_back({std::string(trim_spaces(plain(*key))), "json", plain(*value)});
    }
    settle_types(tools, name, arguments);
    return ToolCall{.name = name, .arguments = join_arguments(arguments)};
}

// <tool_call>{"name": "f", "arguments": {"k": "v"}}. SmolLM2 was taught to put a list of them there.
static void read_chatml(View rest, std::vector<ToolCall>* calls) {
    if (!take_until(&rest, marker("<tool_call>"))) return;
    for (const std::string& object : split_list(plain(rest))) {
        std::vector<Argument> members;
        split_arguments(object, &members);
        ToolCall call = {.arguments = "{}"};
        for (const Argument& member : members) {
            if (member.key == "name") call.name = member.value;
            if (member.key == "arguments") call.arguments = join_arguments(spell_arguments(member.value));
        }
        if (!call.name.empty()) calls->push_back(std::move(call));
    }
}

void take_calls(ChatStyle style, const std::string& tools, std::string* markup,
                std::vector<ToolCall>* calls) {
    if (markup->empty()) return;
    const std::string end = style == ChatStyle::kimi_k3 ? marker("<|close|>call") + marker("<|sep|>")
                            : is_deepseek(style)        ? "</" + marker("｜DSML｜invoke>")
                                                        : marker("</tool_call>");
    View rest = *markup;
    while (const std::optional<View> body = take_until(&rest, end)) {
        std::optional<ToolCall> call;
        if (style == ChatStyle::kimi_k3) call = read_kimi_k3(*body);
        if (is_deepseek(style)) call = read_deepseek(*body);
        if (is_glm(style)) call = read_glm(*body, tools);
        if (is_chatml(style)) read_chatml(*body, calls);
        if (call && !call->name.empty()) calls->push_back(std::move(*call));
    }
    markup->erase(0, markup->size() - rest.size());
}

}  // namespace spillway
