#include "jinja/print.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <vector>

#include "base/unicode.h"
#include "jinja/operators.h"

namespace spillway::jinja {

namespace {

struct Printer {
    Context& c;
    bool is_json = false, is_ascii = false, sorts_keys = false;
    Value indent = kNone;
    Value comma = string_value(", ", kForeignText), colon = string_value(": ", kForeignText);
    Value text = string_value("");
    int level = 0;
};

}  // namespace

static void put(Printer& p, std::string_view text) { append(p.c, &p.text, text, kForeignText); }

static std::string real_text(double x, bool is_json) {
    if (std::isnan(x)) return is_json ? "NaN" : "nan";
    if (std::isinf(x)) return std::string(x < 0 ? "-" : "") + (is_json ? "Infinity" : "inf");
    const bool is_fixed = x == 0 || (std::abs(x) >= 1e-4 && std::abs(x) < 1e16);
    char digits[32];
    const auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
    const std::string text(digits, std::to_chars(digits, std::end(digits), x, format).ptr);
    return is_fixed && text.find('.') == text.npos ? text + ".0" : text;
}

static std::string escape_of(const Printer& p, int32_t code) {
    const std::string_view controls = p.is_json ? "\n\t\r\b\f" : "\n\t\r";
    if (code < ' ' && controls.find(char(code)) != controls.npos)
        return {'\\', "ntrbf"[controls.find(char(code))]};
    if (code == '\\' || code == '"' || code == '\'') return {'\\', char(code)};
    if (!p.is_json) return strf(code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
    if (code < 0x10000) return strf("\\u%04x", code);
    return strf("\\u%04x\\u%04x", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
}

static void put_quoted(Printer& p, const Value& string) {
    const std::string_view text = view(string);
    spend(p.c, std::ssize(text) / 4);
    const char quote =
        p.is_json || (text.find('\'') != text.npos && text.find('"') == text.npos) ? '"' : '\'';
    put(p, {&quote, 1});
    size_t done = 0;
    for (size_t at = 0, bytes = 0; at < text.size() && is_running(p.c); at += bytes) {
        const Character c = first_character(text.substr(at));
        bytes = c.bytes;
        const bool is_plain = c.code < 0x7F ? c.code >= ' ' && c.code != quote && c.code != '\\'
                              : p.is_json   ? !p.is_ascii
                                            : is_printable(c.code);
        if (is_plain || c.code < 0) continue;
        append(p.c, &p.text, substring(string, text.substr(done, at - done)));
        put(p, escape_of(p, c.code));
        done = at + bytes;
    }
    append(p.c, &p.text, substring(string, text.substr(done)));
    put(p, {&quote, 1});
}

static void put_line(Printer& p) {
    if (!is_string(p.indent)) return;
    put(p, "\n");
    for (int i = 0; i < p.level; i++) append(p.c, &p.text, p.indent);
}

static void put_value(Printer& p, const Value& v);

// JSON's keys are strings.
static void put_key(Printer& p, const Value& key) {
    const bool needs_quotes = p.is_json && !is_string(key);
    if (needs_quotes && key.kind > Kind::string) refuse(p.c, "make a JSON key of", key);
    put(p, needs_quotes ? "\"" : "");
    put_value(p, key);
    put(p, needs_quotes ? "\"" : "");
    append(p.c, &p.text, p.colon);
}

static void put_items(Printer& p, const Value& v) {
    const bool is_dict = v.kind == Kind::dict, is_tuple = v.kind == Kind::tuple && !p.is_json;
    std::vector<const Value*> keys;
    for (size_t i = 0; i < v.size && is_dict; i++) keys.push_back(v.items + 2 * i);
    spend(p.c, std::ssize(keys));
    if (p.sorts_keys)
        std::ranges::stable_sort(keys, [&](const Value* a, const Value* b) { return less(p.c, *a, *b); });
    put(p, is_dict ? "{" : is_tuple ? "(" : "[");
    p.level++;
    for (uint32_t i = 0; i < v.size && is_running(p.c); i++) {
        if (i > 0) append(p.c, &p.text, p.comma);
        put_line(p);
        if (is_dict) put_key(p, *keys[i]);
        put_value(p, is_dict ? keys[i][1] : item_at(v, i));
    }
    p.level--;
    if (v.size > 0) put_line(p);
    put(p, is_dict ? "}" : !is_tuple ? "]" : v.size == 1 ? ",)" : ")");
}

static void put_value(Printer& p, const Value& v) {
    const Nested nested(p.c);
    spend(p.c, 2);
    if (!is_running(p.c)) return;
    switch (v.kind) {
        case Kind::none: return put(p, p.is_json ? "null" : "None");
        case Kind::boolean:
            return put(p, v.integer ? (p.is_json ? "true" : "True") : (p.is_json ? "false" : "False"));
        case Kind::integer: return put(p, std::to_string(v.integer));
        case Kind::real: return put(p, v.size == 1 ? std::to_string(v.digits) : real_text(v.real, p.is_json));
        case Kind::string: return put_quoted(p, v);
        case Kind::list:
        case Kind::tuple:
        case Kind::dict: return put_items(p, v);
        default: break;
    }
    if (is_defined(v) || p.is_json) refuse(p.c, "print", v);
    put(p, "Undefined");
}

Value to_repr(Context& c, const Value& v) {
    Printer printer = {c};
    put_value(printer, v);
    return printer.text;
}

Value to_string(Context& c, const Value& v) {
    if (is_string(v)) return v;
    return is_defined(v) ? to_repr(c, v) : string_value("");
}

Value to_json(Context& c, const Value& v, const Arguments& arguments) {
    Printer printer = {.c = c,
                       .is_json = true,
                       .is_ascii = is_true(argument(arguments, 0, "ensure_ascii")),
                       .sorts_keys = is_true(argument(arguments, 3, "sort_keys")),
                       .indent = argument(arguments, 1, "indent")};
    if (is_whole(printer.indent))
        printer.indent = operate(c, Operator::multiply, string_value(" "), printer.indent);
    if (is_string(printer.indent)) printer.comma = string_value(",", kForeignText);
    if (const Value separators = argument(arguments, 2, "separators"); is_given(separators)) {
        printer.comma = to_string(c, get_item(c, separators, integer_value(0)));
        printer.colon = to_string(c, get_item(c, separators, integer_value(1)));
    }
    put_value(printer, v);
    return printer.text;
}

}  // namespace spillway::jinja
