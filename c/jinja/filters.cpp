// The filters of single values.
#include <charconv>
#include <cmath>

#include "base/unicode.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/strings.h"

namespace spillway::jinja {

static Value default_filter(Context&, const Value& v, const Arguments& a) {
    const bool is_missing = !is_defined(v) || (is_true(argument(a, 1, "boolean")) && !is_true(v));
    return is_missing ? argument(a, 0, "default_value", string_value("")) : v;
}

// ---- Strings

static Value string_filter(Context& c, const Value& v, const Arguments&) { return to_string(c, v); }
static Value escape(Context& c, const Value& v, const Arguments&) { return escape_html(c, to_string(c, v)); }

static Value safe(Context& c, const Value& v, const Arguments&) {
    Value text = to_string(c, v);
    text.is_escaped = true;
    return text;
}

static Value trim(Context& c, const Value& v, const Arguments& a) {
    return find_string_method("strip")(c, to_string(c, v), a);
}

template <Casing kCasing>
static Value recased(Context& c, const Value& v, const Arguments&) {
    return change_case(c, to_string(c, v), kCasing);
}

static Value replace_filter(Context& c, const Value& v, const Arguments& a) {
    return replace(c, to_string(c, v), to_string(c, argument(a, 0, "old")),
                   to_string(c, argument(a, 1, "new")), integer_argument(c, a, 2, "count", -1));
}

static Value format(Context& c, const Value& v, const Arguments& a) {
    return percent_format(c, to_string(c, v), a.positional);
}

static Value word_count(Context& c, const Value& v, const Arguments&) {
    int64_t words = 0;
    bool in_word = false;
    std::string_view rest = view(to_string(c, v));
    spend(c, std::ssize(rest));
    while (!rest.empty() && is_running(c)) {
        const Character next = first_character(rest);
        words += !in_word && is_word_character(next.code);
        in_word = is_word_character(next.code);
        rest.remove_prefix(next.bytes);
    }
    return integer_value(words);
}

static Value indent(Context& c, const Value& v, const Arguments& a) {
    if (!is_string(v)) return refuse(c, "indent", v);
    Value margin = argument(a, 0, "width", integer_value(4));
    if (!is_string(margin)) margin = to_string(c, operate(c, Operator::multiply, string_value(" "), margin));
    const bool with_first = is_true(argument(a, 1, "first")), with_blank = is_true(argument(a, 2, "blank"));
    const Value lines = split_lines(c, operate(c, Operator::concatenate, v, string_value("\n")), false);
    Value text = string_value("");
    for (uint32_t i = 0; i < lines.size; i++) {
        if (i > 0) append(c, &text, "\n", kForeignText);
        if (i == 0 ? with_first : with_blank || lines.items[i].size > 0) append(c, &text, margin);
        append(c, &text, lines.items[i]);
    }
    return text;
}

// ---- Numbers

// Whether all of the text, less its spaces and a plus sign, is a number.
template <class Number>
static bool read_number(Context& c, const Value& string, Number* number, auto... base) {
    spend(c, string.size / 4);
    std::string_view text = trim_spaces(view(string));
    if (text.starts_with('+')) text.remove_prefix(1);
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), *number, base...);
    return error == std::errc() && end == text.data() + text.size();
}

// None if it is no number.
static Value to_real(Context& c, const Value& v) {
    if (!is_defined(v)) return refuse(c, "make a number of", v);
    if (is_number(v)) return real_value(as_real(v));
    double x = 0;
    const bool is_read = is_string(v) && read_number(c, v, &x);
    return is_read ? real_value(x) : kNone;
}

static Value float_filter(Context& c, const Value& v, const Arguments& a) {
    const Value x = to_real(c, v);
    return is_given(x) ? x : argument(a, 0, "default", real_value(0));
}

static Value int_filter(Context& c, const Value& v, const Arguments& a) {
    if (is_whole(v)) return integer_value(v.integer);
    const int64_t base = integer_argument(c, a, 1, "base", 10);
    int64_t n = 0;
    const bool is_read = is_string(v) && base >= 2 && base <= 36 && read_number(c, v, &n, int(base));
    if (is_read) return integer_value(n);
    const Value x = to_real(c, v);
    if (!is_given(x) || !std::isfinite(x.real)) return argument(a, 0, "default", integer_value(0));
    return std::abs(x.real) < 0x1p63 ? integer_value(int64_t(x.real)) : raise(c, "an integer is too large");
}

static Value absolute(Context& c, const Value& v, const Arguments&) {
    const Value zero = integer_value(0);
    return operate(c, less(c, v, zero) ? Operator::subtract : Operator::add, zero, v);
}

static Value round_filter(Context& c, const Value& v, const Arguments& a) {
    if (!is_number(v)) return refuse(c, "round", v);
    const int64_t digits = integer_argument(c, a, 0, "precision", 0);
    const std::string_view method = view(to_string(c, argument(a, 1, "method")));
    const double scale = std::pow(10.0, double(digits)), scaled = as_real(v) * scale;
    if (method == "ceil" || method == "floor")
        return real_value((method == "ceil" ? std::ceil(scaled) : std::floor(scaled)) / scale);
    if (digits < 0 || digits > 20) return raise(c, "round takes 0 to 20 digits");
    if (is_whole(v)) return v;
    // Decimal text rounds the exact value, as Python does; the product above may already have been rounded.
    char text[400];
    const char* end = std::to_chars(text, std::end(text), v.real, std::chars_format::fixed, int(digits)).ptr;
    return to_real(c, string_value({text, end}));
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", absolute},
    {"capitalize", recased<Casing::first_capital>},
    {"d", default_filter},
    {"default", default_filter},
    {"e", escape},
    {"escape", escape},
    {"float", float_filter},
    {"format", format},
    {"indent", indent},
    {"int", int_filter},
    {"lower", recased<Casing::lower>},
    {"replace", replace_filter},
    {"round", round_filter},
    {"safe", safe},
    {"string", string_filter},
    {"title", recased<Casing::after_separators>},
    {"tojson", to_json},
    {"trim", trim},
    {"upper", recased<Casing::upper>},
    {"wordcount", word_count},
};

Builtin find_filter(std::string_view name) {
    const Builtin filter = find_builtin(kFilters, name);
    return filter ? filter : find_sequence_filter(name);
}

}  // namespace spillway::jinja
