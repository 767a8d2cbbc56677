#include "text/calls.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/unicode.h"
#include "text/tool_json.h"

namespace spillway {

using View = std::string_view;

static std::string escaped(View text) {
    const std::string quoted = dump_json(text);
    return quoted.substr(1, quoted.size() - 2);
}

// Models put raw line breaks into JSON strings, so those are escaped.
static void scan_byte(JsonScan& scan, char byte, std::string* json) {
    if (byte == kMarkerByte) return;
    const bool is_control = scan.in_string && !scan.is_escaped && uint8_t(byte) < ' ';
    *json += is_control ? escaped({&byte, 1}) : std::string(1, byte);
    if (byte == '"' && !scan.is_escaped) scan.in_string = !scan.in_string;
    scan.is_escaped = scan.in_string && byte == '\\' && !scan.is_escaped;
    if (!scan.in_string) scan.depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
}

// Appends to *json until its value ends or a tag interrupts it. Fails, at the end, if the markup ends first.
static Cursor after_json(Cursor c, JsonScan& scan, std::string* json) {
    while (c.ok && !is_at_end(c)) {
        const char byte = c.rest[0];
        const View ends = scan.depth > 0 ? "<\xFF" : "<\xFF,}] \t\r\n";
        if (!scan.in_string && ends.find(byte) != View::npos) return c;
        scan_byte(scan, byte, json);
        c = advanced(c, 1);
        if (!scan.in_string && scan.depth == 0 && (byte == '"' || byte == '}' || byte == ']')) return c;
    }
    return failed(c);
}

static Cursor after_json_string(Cursor c, std::string* text) {
    JsonScan scan;
    std::string json;
    c = after_json(after(c, "\"").ok ? c : failed(c), scan, &json);
    if (!c.ok || !json_type(json)) return failed(c);
    *text = Json::parse(json).get<std::string>();
    return c;
}

// ---- Writing the arguments

static const ValueTypes& argument_types(const CallReader& r) {
    return types_of(r.head.tool->arguments, r.argument.key);
}

static void begin_argument(CallReader& r, const ArgumentHead& argument, CallStage stage) {
    r.stage = r.head.keys.contains(argument.key) ? CallStage::malformed : stage;
    r.head.keys.insert(argument.key);
    r.argument = argument;
    r.kind = ValueKind::undecided;
    r.value.clear();
    r.has_marker = false;
    r.scan = {};
}

static void write_key(CallReader& r) {
    r.json += (r.head.keys.size() == 1 ? "{" : ", ") + dump_json(r.argument.key) + ": ";
}

static void write_whole_value(CallReader& r) {
    write_key(r);
    r.json += typed_value(r.value, r.argument.notation, argument_types(r));
}

static void complete(CallReader& r) {
    r.json += r.head.keys.empty() ? "{}" : "}";
    r.stage = CallStage::complete;
}

// ---- Arguments between tags

// Once the value's type is certain, its text is passed on as it comes.
static void add_text(CallReader& r, View markup) {
    std::string text = markup_text(markup);
    r.has_marker |= text.size() < markup.size();
    if (r.kind == ValueKind::undecided) {
        r.value += text;
        if (!r.argument.has_value_tag || r.value.empty()) return;
        r.kind = foresee_value(r.value, r.argument.notation, argument_types(r));
        if (r.kind == ValueKind::undecided) return;
        write_key(r);
        if (r.kind == ValueKind::string) r.json += '"';
        text = std::exchange(r.value, {});
    }
    const size_t before = r.value.size();
    if (r.kind == ValueKind::structure)
        for (const char byte : text) scan_byte(r.scan, byte, &r.value);
    r.json += r.kind == ValueKind::string ? escaped(text) : r.value.substr(before);
}

// Whether a finished value can be accepted. One that lacks its opening tag is unambiguous only if it is plain
// text.
static bool is_sound(const CallReader& r, bool is_closed) {
    if (r.kind == ValueKind::structure) return json_type(r.value) != nullptr;
    if (r.argument.has_value_tag) return true;
    return !r.has_marker && (is_closed || !trim_spaces(r.value).empty());
}

static Cursor read_value(const ReplySyntax& s, Cursor c, CallReader& r) {
    const ValueScan scan = scan_value(s, c, r.head, r.has_marker);
    if (scan.end != ValueEnd::missing) add_text(r, c.rest.substr(0, scan.text_bytes));
    if (scan.end == ValueEnd::pending) return advanced(c, scan.read_bytes);
    const bool is_whole = scan.end == ValueEnd::found && is_sound(r, scan.read_bytes > scan.text_bytes);
    r.stage = is_whole ? CallStage::arguments : CallStage::malformed;
    if (is_whole && r.kind == ValueKind::undecided) write_whole_value(r);
    if (is_whole && r.kind == ValueKind::string) r.json += '"';
    return advanced(c, scan.read_bytes);
}

// Without its closing tag a call may have lost arguments too, so it must have some, and all that are
// required.
static bool may_lack_close(const ReplySyntax& s, Cursor c, const CallReader& r) {
    const auto is_given = [&](const std::string& key) { return r.head.keys.contains(key); };
    return ends_call(s, c) && !(c.rest.empty() && c.ending == Ending::cut) &&
           (r.has_json_body ||
            (!r.head.keys.empty() && std::ranges::all_of(r.head.tool->arguments.required, is_given)));
}

static Cursor read_arguments(const ReplySyntax& s, Cursor start, CallReader& r) {
    const Cursor c = after_spaces(after_optional(after_spaces(start), s.json_close));
    const Cursor closed = after(c, s.call_close);
    std::map<std::string, std::string> attributes;
    const Cursor tagged = after_attributes(s, after(c, s.json_open), &attributes);
    const Cursor body = after(tagged.ok ? tagged : c, " {");
    ArgumentHead argument;
    const Cursor value = closed.ok || body.ok ? failed(c) : after_argument_head(s, c, r.head, &argument);
    const bool is_unclosed = !closed.ok && may_lack_close(s, c, r);
    if (must_wait(c)) return start;
    if (closed.ok || is_unclosed) {
        complete(r);
        return closed.ok ? closed : c;
    }
    if (value.ok) {
        begin_argument(r, argument, CallStage::value);
        return value;
    }
    const bool is_json = body.ok && r.head.keys.empty() && !r.has_json_body;
    r.stage = is_json ? CallStage::members : CallStage::malformed;
    r.has_json_body = is_json;
    return is_json ? body : c;
}

// ---- Arguments as the members of a JSON object

static Cursor read_members(Cursor start, CallReader& r) {
    const Cursor closed = after(start, " ,? }");
    ArgumentHead argument = {.notation = Notation::json};
    const Cursor key = after(start, r.head.keys.empty() ? " " : " , ");
    const Cursor value = closed.ok ? failed(start) : after(after_json_string(key, &argument.key), " : ");
    if (must_wait(start)) return start;
    if (!value.ok) {
        r.stage = !closed.ok     ? CallStage::malformed
                  : r.is_wrapped ? CallStage::object_end
                                 : CallStage::arguments;
        return closed.ok ? closed : start;
    }
    begin_argument(r, argument, CallStage::member_value);
    r.kind =
        foresee_value(value.rest.substr(0, 1),
                      value.rest.starts_with('"') ? Notation::string : Notation::json, argument_types(r));
    if (r.kind != ValueKind::undecided && r.stage != CallStage::malformed) write_key(r);
    return value;
}

static Cursor read_member_value(Cursor start, CallReader& r) {
    const size_t before = r.value.size();
    Cursor c = after_json(start, r.scan, &r.value);
    if (r.kind != ValueKind::undecided) r.json += r.value.substr(before);
    const bool is_whole = c.ok;
    c.ok = true;
    if (must_wait(c)) return c;
    const bool is_python = r.value == "True" || r.value == "False" || r.value == "None";
    r.stage = is_whole && (json_type(r.value) || is_python) ? CallStage::members : CallStage::malformed;
    if (r.stage == CallStage::members && r.kind == ValueKind::undecided) write_whole_value(r);
    return c;
}

// Reads the brace that closes {"name": ..., "arguments": {...}}. It may be missing if the call ends there.
static Cursor read_object_end(const ReplySyntax& s, Cursor start, CallReader& r) {
    const Cursor c = after_spaces(start), closed = after(c, ",? }");
    const bool has_ended = closed.ok || after(c, s.call_close).ok || after(c, "]").ok ||
                           (is_at_end(c) && c.ending == Ending::stopped);
    if (must_wait(c)) return start;
    r.stage = CallStage::malformed;
    if (has_ended) complete(r);
    return closed.ok ? closed : c;
}

Cursor call_read(const ReplySyntax& s, Cursor c, CallReader& r) {
    while (true) {
        const CallStage stage = r.stage;
        *c.ran_out = false;
        switch (stage) {
            case CallStage::arguments: c = read_arguments(s, c, r); break;
            case CallStage::value: c = read_value(s, c, r); break;
            case CallStage::members: c = read_members(c, r); break;
            case CallStage::member_value: c = read_member_value(c, r); break;
            case CallStage::object_end: c = read_object_end(s, c, r); break;
            default: break;
        }
        if (r.stage == stage) return c;
    }
}

// ---- A call as one JSON object: {"name": "f", "arguments": {"k": "v"}}

static bool names_arguments(const std::string& key) { return key == "arguments" || key == "parameters"; }

// Reads a call whose members may come in any order, and whose arguments may be absent or a string of JSON.
// Such a call cannot be streamed, so this matches only a complete object.
static Cursor after_whole_object(Cursor c, std::span<const Tool> tools, CallReader* r) {
    JsonScan scan;
    std::string json;
    c = after_json(c, scan, &json);
    Json object, arguments;
    if (!c.ok || !parse_json(json, "", &object).ok()) return failed(c);
    for (const auto& member : object.items()) {
        const std::string& key = member.key();
        if (key == "name" && member.value().is_string())
            r->head.tool = find_tool(tools, member.value().get<std::string>());
        else if (names_arguments(key) && arguments.is_null())
            arguments = member.value();
        else if (key != "type" && key != "id")
            return failed(c);
    }
    if (arguments.is_string() && !parse_json(arguments.get<std::string>(), "", &arguments).ok())
        return failed(c);
    if (!r->head.tool || !(arguments.is_object() || arguments.is_null())) return failed(c);
    for (const auto& member : arguments.items()) {
        begin_argument(*r, {member.key(), Notation::json}, CallStage::members);
        r->value = dump_json(member.value());
        write_whole_value(*r);
    }
    complete(*r);
    return c;
}

// `may_stream` lets the call begin before the object has ended.
static Cursor after_json_call(Cursor start, std::span<const Tool> tools, bool may_stream, CallReader* r) {
    std::string first, name, second;
    const Cursor members = after_optional(after(start, "{ "), R"("type" : "function" , )");
    const Cursor value = after(after_json_string(members, &first), " : ");
    if (!value.ok || (first != "name" && first != "id" && !names_arguments(first))) return failed(start);
    if (first == "name") {
        const Cursor named = after_json_string(value, &name);
        const Tool* tool = find_tool(tools, name);
        if (!named.ok || !tool) return failed(start);
        const Cursor body = after(after_json_string(after(named, " , "), &second), " : {");
        if (body.ok && names_arguments(second) && may_stream) {
            *r = {.head = {tool}, .stage = CallStage::members, .is_wrapped = true};
            return body;
        }
    }
    return after_whole_object(start, tools, r);
}

// Llama 3 needs no tag before a call. In other formats an untagged object is an answer, unless a closing tag
// or an earlier call shows that it is not.
static Cursor after_untagged_call(const ReplySyntax& s, Cursor c, std::span<const Tool> tools,
                                  CallPlace place, CallReader* r) {
    if (place == CallPlace::after_call) return after_json_call(after(c, " ,?;? "), tools, true, r);
    if (place == CallPlace::within_text) return failed(c);
    const bool is_llama = s.calls == CallFormat::llama3;
    c = after_json_call(after(c, is_llama ? " [? " : " "), tools, is_llama, r);
    if (is_llama) return r->is_wrapped || !r->head.keys.empty() ? c : failed(c);
    return after(after_spaces(c), s.call_close).ok ? c : failed(c);
}

Cursor after_call_start(const ReplySyntax& s, Cursor start, std::span<const Tool> tools, CallPlace place,
                        CallReader* r) {
    Cursor c = place == CallPlace::after_call ? after_spaces(start) : after_optional(start, s.before_calls);
    const Cursor block = after(c, s.block_open);
    if (block.ok) c = after_spaces(block);
    const bool has_tags = !s.argument_open.empty();
    *r = {};
    const Cursor head =
        has_tags ? after_call_head(s, c, tools, place != CallPlace::within_text, &r->head) : failed(c);
    if (head.ok) return head;
    *r = {};
    const Cursor opened = block.ok ? block : after(c, s.call_open);
    if (opened.ok) return after_json_call(after(opened, " [? "), tools, true, r);
    return has_tags ? failed(c) : after_untagged_call(s, start, tools, place, r);
}

Cursor after_call_end(const ReplySyntax& s, Cursor start) {
    Cursor c = start;
    if (s.argument_open.empty()) c = after_optional(after_optional(c, " }"), " ]");
    for (const Tag* tag : {&s.call_close, &s.block_close}) {
        const Cursor closed = after(after_spaces(c), *tag);
        if (closed.ok) c = closed;
    }
    return is_at_end(after_spaces(c)) ? after_spaces(c) : c;
}

}  // namespace spillway
