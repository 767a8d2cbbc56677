#include "text/call_tags.h"

#include <algorithm>
#include <optional>

#include "text/tool_json.h"

namespace spillway {

using View = std::string_view;
using Attributes = std::map<std::string, std::string>;

constexpr size_t kMaxAttributes = 8;

Cursor after_attributes(const ReplySyntax& s, Cursor c, Attributes* attributes) {
    for (size_t count = 0; c.ok && count <= kMaxAttributes; count++) {
        c = after_spaces(c);
        const Cursor closed = after(c, s.attributes_close);
        if (closed.ok) return closed;
        std::string name, value;
        c = after(after_name(c, "=<>", &name), "= ");
        const View quote = after(c, "\"").ok ? "\"" : after(c, "'").ok ? "'" : "";
        c = after(after_name(after(c, quote), quote.empty() ? " >" : quote, &value), quote);
        (*attributes)[name] = s.calls == CallFormat::kimi_k3 ? unescape_attribute(value) : value;
    }
    return failed(c);
}

static bool is_awaited(const CallHead& call, const std::string& key) {
    return call.tool && call.tool->arguments.declared.contains(key) && !call.keys.contains(key);
}

// <arg_key>k</arg_key><arg_value>, of which one tag may be missing. Only the schema can tell a key that lacks
// its opening tag from other text.
static Cursor after_glm_key(const ReplySyntax& s, Cursor c, const CallHead& call, ArgumentHead* argument) {
    const Cursor opened = after(c, s.argument_open);
    const Cursor named = after_name(after_spaces(opened.ok ? opened : c), "<", &argument->key);
    const Cursor closed = after(after_spaces(named), s.key_close);
    const Cursor value = after(after_spaces(closed.ok ? closed : named), s.value_open);
    argument->has_value_tag = value.ok;
    if (opened.ok + closed.ok + value.ok < 2 || (!opened.ok && !is_awaited(call, argument->key)))
        return failed(c);
    return value.ok ? value : closed;
}

Cursor after_argument_head(const ReplySyntax& s, Cursor c, const CallHead& call, ArgumentHead* argument) {
    *argument = {};
    if (has_glm_calls(s.calls)) return after_glm_key(s, c, call, argument);
    c = after(c, s.argument_open);
    if (s.calls == CallFormat::qwen_xml) return after(after_name(c, "<>", &argument->key), ">\n?");

    Attributes attributes;
    c = after_attributes(s, c, &attributes);
    const bool is_kimi = s.calls == CallFormat::kimi_k3;
    const std::string& type = attributes[is_kimi ? "type" : "string"];
    argument->key = attributes[is_kimi ? "key" : "name"];
    if (!type.empty())
        argument->notation = type == (is_kimi ? "string" : "true") ? Notation::string : Notation::json;
    return argument->key.empty() ? failed(c) : c;
}

// GLM's format has no delimiter after the tool's name. So each offered name is tried, and exactly one must be
// followed by the rest of a call.
static Cursor after_glm_name(const ReplySyntax& s, Cursor c, std::span<const Tool> tools, bool has_tag,
                             CallHead* call) {
    Cursor found = failed(c);
    for (const Tool& tool : tools) {
        if (View(tool.name).starts_with(c.rest)) *c.ran_out = true;
        if (!c.rest.starts_with(tool.name)) continue;
        const Cursor named = advanced(c, tool.name.size()), next = after_spaces(named);
        ArgumentHead argument;
        const bool has_argument = (has_tag || after(next, s.argument_open).ok) &&
                                  after_argument_head(s, next, {&tool}, &argument).ok;
        if (!has_argument && !after(next, s.call_close).ok && !(has_tag && after(next, "{").ok)) continue;
        if (found.ok && found.rest.size() != named.rest.size()) return failed(c);
        found = named;
        call->tool = &tool;
    }
    return found;
}

Cursor after_call_head(const ReplySyntax& s, Cursor c, std::span<const Tool> tools, bool may_omit_tag,
                       CallHead* call) {
    const Cursor opened = after(c, s.call_open);
    if (has_glm_calls(s.calls) && (opened.ok || may_omit_tag))
        return after_glm_name(s, opened.ok ? after_spaces(opened) : c, tools, opened.ok, call);
    Attributes attributes;
    std::string& name = attributes[s.calls == CallFormat::kimi_k3 ? "tool" : "name"];
    c = s.calls == CallFormat::qwen_xml ? after(after_name(opened, "<>", &name), ">")
                                        : after_attributes(s, opened, &attributes);
    call->tool = find_tool(tools, name);
    return call->tool ? c : failed(c);
}

bool ends_call(const ReplySyntax& s, Cursor c) {
    c = after_spaces(c);
    return is_at_end(c) || after(c, s.call_open).ok || after(c, s.block_close).ok ||
           after(c, s.reply_close).ok;
}

// ---- The end of a value

static bool closes_call(const ReplySyntax& s, Cursor c) { return ends_call(s, after(c, s.call_close)); }

// Whether the call goes on in good order after a value's closing tag.
static bool follows_value(const ReplySyntax& s, Cursor c, const CallHead& call) {
    c = after_spaces(c);
    ArgumentHead next;
    return after_argument_head(s, c, call, &next).ok || closes_call(s, c) || ends_call(s, c);
}

// Whether the text after a closing tag looks less like more of the value than like another argument whose
// head is damaged. `c` is at the tag, and `next` after it.
static bool may_hide_argument(const ReplySyntax& s, Cursor c, Cursor next) {
    if (next.rest.empty() || after(next, s.argument_close).ok) return false;
    if (s.calls == CallFormat::kimi_k3) return View(" \n.,;:)`'").find(next.rest[0]) == View::npos;
    if (s.calls == CallFormat::qwen_xml) return c.rest.starts_with('\n') && next.rest.starts_with('\n');
    if (!has_glm_calls(s.calls)) return next.rest.starts_with('\n') || next.rest.starts_with('<');
    const Cursor tag = advanced(next, std::min(next.rest.find(kMarkerByte), next.rest.size()));
    return after(tag, s.argument_open).ok || after(tag, s.key_close).ok || after(tag, s.value_open).ok;
}

// Matches the opening tags of an argument inside a value. Either the value quotes them, or its own closing
// tag is missing and they begin the next argument; *is_next says whether the latter is possible.
static Cursor after_inner_head(const ReplySyntax& s, Cursor c, const CallHead& call, bool* is_next) {
    ArgumentHead inner;
    const Cursor head = after_argument_head(s, after(c, s.argument_open).ok ? c : failed(c), call, &inner);
    *is_next = head.ok && inner.has_value_tag && is_awaited(call, inner.key);
    if (head.ok && (inner.has_value_tag || is_awaited(call, inner.key))) return head;
    return after(after_spaces(after(c, s.key_close)), s.value_open);
}

// Where a value ends that lacks its closing tag: after that tag's spelling, or where the next argument begins
// or the call ends.
static Cursor after_unclosed_value(const ReplySyntax& s, Cursor c, const CallHead& call) {
    const Cursor spelled = after(c, s.unmarked_argument_close);
    if (spelled.ok && follows_value(s, spelled, call)) return spelled;
    bool is_next = false;
    after_inner_head(s, c, call, &is_next);
    return is_next || closes_call(s, c) ? c : failed(c);
}

// Finds the end of an ambiguous value, once the reply has ended. Quoted arguments nest, and the value's own
// closing tag is preferred. That tag is assumed to be missing only if the value holds no marker, because a
// marker could be the remains of a damaged tag.
static ValueScan resolve_value(const ReplySyntax& s, Cursor start, size_t from, const CallHead& call,
                               bool has_marker) {
    const auto offset = [&](Cursor c) { return start.rest.size() - c.rest.size(); };
    std::optional<ValueScan> before_prose, unclosed;
    bool may_be_unclosed = start.ending == Ending::stopped && !has_marker;
    const size_t first_marker = start.rest.find(kMarkerByte);
    int64_t depth = 0;
    for (size_t at = from; at < start.rest.size();) {
        const Cursor c = advanced(start, at), closed = after(c, s.argument_close);
        bool is_next = false;
        const Cursor inner = after_inner_head(s, c, call, &is_next);
        if (before_prose && after(c, s.call_open).ok) break;
        const Cursor ended =
            may_be_unclosed && at <= first_marker ? after_unclosed_value(s, c, call) : failed(c);
        if (ended.ok) unclosed = {ValueEnd::found, at, offset(ended)};
        if (unclosed || closed.ok || inner.ok) may_be_unclosed = false;
        if (closed.ok && depth == 0) {
            const ValueScan here = {ValueEnd::found, at, offset(closed)};
            if (follows_value(s, closed, call)) return here;
            const bool is_before_close = after(after_spaces(closed), s.call_close).ok;
            if (!is_before_close && may_hide_argument(s, c, closed)) break;
            if (is_before_close && !before_prose) before_prose = here;
        }
        depth = std::max<int64_t>(depth + inner.ok - closed.ok, 0);
        at = start.rest.find_first_of(kTagStarts, closed.ok  ? offset(closed)
                                                  : inner.ok ? offset(inner)
                                                             : at + 1);
    }
    return before_prose.value_or(unclosed.value_or(ValueScan{ValueEnd::missing, 0, 0}));
}

ValueScan scan_value(const ReplySyntax& s, Cursor start, const CallHead& call, bool has_marker) {
    const bool is_open = start.ending == Ending::open;
    for (size_t at = start.rest.find_first_of(kTagStarts); at != View::npos;
         at = start.rest.find_first_of(kTagStarts, at + 1)) {
        const Cursor c = advanced(start, at), closed = after(c, s.argument_close);
        bool is_next = false;
        const bool is_end = closed.ok && follows_value(s, closed, call);
        const bool is_doubtful = !is_end && (closed.ok || after_inner_head(s, c, call, &is_next).ok ||
                                             after_unclosed_value(s, c, call).ok);
        if (must_wait(c) || (is_doubtful && is_open)) return {ValueEnd::pending, at, at};
        if (is_end) return {ValueEnd::found, at, start.rest.size() - closed.rest.size()};
        if (is_doubtful) return resolve_value(s, start, at, call, has_marker);
    }
    return {is_open ? ValueEnd::pending : ValueEnd::missing, start.rest.size(), start.rest.size()};
}

}  // namespace spillway
