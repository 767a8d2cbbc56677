#include "text/markup.h"

#include "base/unicode.h"

namespace spillway {

using View = std::string_view;

constexpr size_t kMaxNameBytes = 256;

std::string markup_text(View markup) {
    std::string text(markup);
    std::erase(text, kMarkerByte);
    return text;
}

// In the patterns below, square brackets enclose a marker.

static ReplySyntax kimi_syntax() {
    const auto open = [](const char* name) { return strf("[<|open|>]%s[<|sep|>]", name); };
    const auto close = [](const char* name) { return strf("[<|close|>]%s[<|sep|>]", name); };
    return {.think_close = {close("think"), open("response")},
            .content_open = {open("response")},
            .content_close = {close("response")},
            .reply_close = {close("message")},
            .block_open = {open("tools")},
            .block_close = {close("tools")},
            .call_open = {"[<|open|>]call"},
            .call_close = {close("call")},
            .argument_open = {"[<|open|>]argument"},
            .argument_close = {close("argument")},
            .attributes_close = {"[<|sep|>]"},
            .json_open = {"[<|open|>]json"},
            .json_close = {close("json")}};
}

// The models sometimes leave the marker out of a closing tag.
static ReplySyntax deepseek_syntax() {
    return {.before_calls = {"\n?\n?"},
            .block_open = {"<?[｜DSML｜] tool_calls>", "<?[｜DSML｜] function_calls>", "<?[｜DSML｜] calls>"},
            .block_close = {"</[｜DSML｜] tool_calls>", "</[｜DSML｜] function_calls>", "</[｜DSML｜] calls>",
                            "</tool_calls>", "</function_calls>", "</ calls>"},
            .call_open = {"<[｜DSML｜] invoke"},
            .call_close = {"\n?</[｜DSML｜] invoke>", "\n?</ invoke>"},
            .argument_open = {"\n?<[｜DSML｜] parameter"},
            .argument_close = {"</[｜DSML｜] parameter>"},
            .unmarked_argument_close = {"</ parameter>"},
            .attributes_close = {">"}};
}

static ReplySyntax glm_syntax() {
    return {.call_open = {"[<tool_call>]"},
            .call_close = {"[</tool_call>]"},
            .argument_open = {"[<arg_key>]"},
            .argument_close = {"[</arg_value>]"},
            .unmarked_argument_close = {"</arg_value>"},
            .key_close = {"[</arg_key>]"},
            .value_open = {"[<arg_value>]"}};
}

static ReplySyntax hy4_syntax() {
    ReplySyntax s = glm_syntax();
    s.block_open = {"[<tool_calls>]"};
    s.block_close = {"[</tool_calls>]"};
    return s;
}

static ReplySyntax qwen_xml_syntax() {
    return {.before_calls = {"\n?\n?"},
            .block_open = {"[<tool_call>]"},
            .block_close = {"[</tool_call>]"},
            .call_open = {"<function="},
            .call_close = {"\n?</function>"},
            .argument_open = {"\n?<parameter="},
            .argument_close = {"\n?</parameter>"}};
}

static ReplySyntax json_syntax() {
    return {.before_calls = {"\n?"},
            .call_open = {"[<tool_call>]", "[<|tool_call|>]", "[<|python_tag|>]"},
            .call_close = {"[</tool_call>]"}};
}

static ReplySyntax call_syntax(CallFormat format) {
    switch (format) {
        case CallFormat::none: return {};
        case CallFormat::kimi_k3: return kimi_syntax();
        case CallFormat::deepseek_v32:
        case CallFormat::deepseek_v4:
        case CallFormat::deepseek_v41: return deepseek_syntax();
        case CallFormat::glm: return glm_syntax();
        case CallFormat::hy4: return hy4_syntax();
        case CallFormat::qwen_xml: return qwen_xml_syntax();
        default: return json_syntax();
    }
}

static void mark_tokens(const Tokenizer& tokenizer, std::string& pattern) {
    for (size_t open = pattern.find('['); open != View::npos; open = pattern.find('[', open)) {
        const size_t bytes = pattern.find(']', open) - open - 1;
        const std::string marker(control_text(tokenizer, View(pattern).substr(open + 1, bytes)));
        const bool has_token = find_control(tokenizer, marker) != kNoToken;
        pattern.replace(open, bytes + 2, has_token ? kMarkerByte + marker : marker);
    }
}

ReplySyntax reply_syntax(const ChatFormat& format, const Tokenizer& tokenizer) {
    ReplySyntax s = call_syntax(format.calls);
    s.calls = format.calls;
    if (s.think_close.empty()) {
        s.think_open = {" [<think>]"};
        s.think_close = {format.pads_think ? "\n*[</think>]" : "[</think>]"};
    }
    for (Tag* tag :
         {&s.think_open, &s.think_close, &s.content_open, &s.content_close, &s.reply_close, &s.block_open,
          &s.block_close, &s.call_open, &s.call_close, &s.argument_open, &s.argument_close,
          &s.attributes_close, &s.key_close, &s.value_open, &s.json_open, &s.json_close})
        for (std::string& pattern : *tag) mark_tokens(tokenizer, pattern);
    return s;
}

bool is_at_end(Cursor c) {
    if (!c.ok || !c.rest.empty()) return false;
    *c.ran_out = true;
    return true;
}

Cursor after(Cursor c, View pattern) {
    for (size_t i = 0; i < pattern.size() && c.ok; i++) {
        const View allowed = pattern[i] == ' ' ? " \t\r\n" : pattern.substr(i, 1);
        const char suffix = i + 1 < pattern.size() ? pattern[i + 1] : '\0';
        const bool repeats = pattern[i] == ' ' || suffix == '*';
        size_t matched = 0;
        while ((repeats || matched == 0) && !is_at_end(c) && allowed.find(c.rest[0]) != View::npos) {
            c.rest.remove_prefix(1);
            matched++;
        }
        c.ok = matched > 0 || repeats || suffix == '?';
        if (suffix == '*' || suffix == '?') i++;
    }
    return c;
}

Cursor after(Cursor c, const Tag& tag) {
    for (const std::string& pattern : tag) {
        const Cursor next = after(c, pattern);
        if (next.ok) return next;
    }
    return failed(c);
}

Cursor after_name(Cursor c, View ends, std::string* name) {
    if (!c.ok) return c;
    const View window = c.rest.substr(0, kMaxNameBytes);
    const size_t bytes =
        std::min(window.find_first_of(std::string(ends) + kMarkerByte + '\n'), window.size());
    if (bytes == kMaxNameBytes || is_at_end(advanced(c, bytes))) return failed(c);
    *name = trim_spaces(window.substr(0, bytes));
    return name->empty() ? failed(c) : advanced(c, bytes);
}

}  // namespace spillway
