#include "jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/unicode.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

namespace spillway::jinja {

using View = std::string_view;

int64_t count_characters(Context& c, View text) {
    spend(c, std::ssize(text) / 16);
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

size_t find_text(Context& c, View text, View part) {
    if (part.empty()) return 0;
    const void* found = text.empty() ? nullptr : memmem(text.data(), text.size(), part.data(), part.size());
    const size_t at = found ? static_cast<const char*>(found) - text.data() : text.size();
    spend(c, int64_t(1 + (at + part.size()) / 16));
    return found ? at : View::npos;
}

static size_t find_last_text(Context& c, View text, View part) {
    for (size_t end = text.size() + 1; end > part.size() && is_running(c); end--) {
        spend(c, 1 + std::ssize(part) / 64);
        if (text.substr(0, end - 1).ends_with(part)) return end - 1 - part.size();
    }
    return View::npos;
}

// Walks from the end if the position is negative, and stops at either end.
static size_t offset_of(Context& c, View text, int64_t position) {
    if (position >= std::ssize(text)) return text.size();
    const size_t from = position < 0 ? text.size() : 0;
    size_t at = from;
    for (; position > 0 && at < text.size(); position--) at += first_character(text.substr(at)).bytes;
    for (; position < 0 && at > 0; position++) at -= last_character(text.substr(0, at)).bytes;
    spend(c, std::abs(int64_t(at - from)) / 4);
    return at;
}

Value slice_string(Context& c, const Value& string, int64_t start, int64_t stop) {
    const size_t begin = offset_of(c, view(string), start), end = offset_of(c, view(string), stop);
    return substring(string, view(string).substr(begin, std::max(begin, end) - begin));
}

Value join(Context& c, const Value& items, const Value& separator) {
    const Value list = iterate(c, items);
    Value text = string_value("");
    for (uint32_t i = 0; i < list.size && is_running(c); i++) {
        if (i > 0) append(c, &text, separator);
        append(c, &text, to_string(c, item_at(list, i)));
    }
    return text;
}

// ---- Splitting

static View take_word(View* rest, bool from_end) {
    size_t bytes = 0;
    while (bytes < rest->size()) {
        const Character next = from_end ? last_character(rest->substr(0, rest->size() - bytes))
                                        : first_character(rest->substr(bytes));
        if (is_space(next.code)) break;
        bytes += next.bytes;
    }
    const View word = from_end ? rest->substr(rest->size() - bytes) : rest->substr(0, bytes);
    *rest = from_end ? trim_end(rest->substr(0, rest->size() - bytes)) : trim_start(rest->substr(bytes));
    return word;
}

// At runs of spaces if the separator is none. At most `count` times, unless that is negative.
static Value split(Context& c, const Value& string, const Value& separator, int64_t count, bool from_end) {
    Value parts = kEmptyList;
    View rest = view(string);
    if (!is_given(separator)) {
        spend(c, std::ssize(rest) / 2);
        rest = from_end ? trim_end(rest) : trim_start(rest);
        while (!rest.empty() && parts.size != count && is_running(c))
            push(c, &parts, substring(string, take_word(&rest, from_end)));
    } else if (!is_string(separator) || separator.size == 0) {
        raise(c, "a separator must be a string that is not empty");
    }
    while (is_string(separator) && parts.size != count && is_running(c)) {
        const size_t at = (from_end ? find_last_text : find_text)(c, rest, view(separator));
        if (at == View::npos) break;
        const View before = rest.substr(0, at), after = rest.substr(at + separator.size);
        push(c, &parts, substring(string, from_end ? after : before));
        rest = from_end ? before : after;
    }
    if (is_given(separator) || !rest.empty()) push(c, &parts, substring(string, rest));
    return from_end ? reversed(c, parts) : parts;
}

template <bool kFromEnd>
static Value split_method(Context& c, const Value& self, const Arguments& a) {
    return split(c, self, argument(a, 0, "sep"), integer_argument(c, a, 1, "maxsplit", -1), kFromEnd);
}

template <bool kFromEnd>
static Value partition(Context& c, const Value& self, const Arguments& a) {
    const Value separator = string_argument(c, a, 0, ""), none = string_value("");
    const Value parts = split(c, self, separator, 1, kFromEnd);
    if (parts.size < 2)
        return copy_list(c, {{kFromEnd ? none : self, none, kFromEnd ? self : none}}, Kind::tuple);
    const Value found = substring(self, view(self).substr(parts.items[0].size, separator.size));
    return copy_list(c, {{parts.items[0], found, parts.items[1]}}, Kind::tuple);
}

Value split_lines(Context& c, const Value& string, bool keeps_ends) {
    constexpr std::u32string_view kEnds = U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029";
    const View text = view(string);
    Value lines = kEmptyList;
    spend(c, std::ssize(text) / 2);
    size_t start = 0;
    for (size_t at = 0, next = 0; at < text.size() && is_running(c); at = next) {
        const Character character = first_character(text.substr(at));
        next = at + (text.substr(at).starts_with("\r\n") ? 2 : character.bytes);
        if (kEnds.find(char32_t(character.code)) == kEnds.npos) continue;
        push(c, &lines, substring(string, text.substr(start, (keeps_ends ? next : at) - start)));
        start = next;
    }
    if (start < text.size()) push(c, &lines, substring(string, text.substr(start)));
    return lines;
}

// ---- Changing

Value replace(Context& c, const Value& string, const Value& from, const Value& to, int64_t count) {
    Value text = string_value("");
    View rest = view(string);
    for (int64_t done = 0; done != count && is_running(c); done++) {
        size_t at = find_text(c, rest, view(from));
        if (from.size == 0 && done > 0) at = rest.empty() ? View::npos : first_character(rest).bytes;
        if (at == View::npos) break;
        append(c, &text, substring(string, rest.substr(0, at)));
        append(c, &text, to);
        rest.remove_prefix(at + from.size);
    }
    append(c, &text, substring(string, rest));
    return text;
}

Value escape_html(Context& c, const Value& string) {
    if (string.is_escaped) return string;
    constexpr View kEntities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    Value text = string;
    for (const auto& [from, to] : kEntities)
        text = replace(c, text, string_value(from), string_value(to, kForeignText), -1);
    text.is_escaped = true;
    return text;
}

static bool is_cased(int32_t code) {
    return utf8proc_toupper(code) != code || utf8proc_tolower(code) != code;
}

// `previous` is negative at the start.
static bool wants_capital(Casing casing, int32_t previous) {
    if (casing == Casing::lower || casing == Casing::upper) return casing == Casing::upper;
    if (previous < 0 || casing == Casing::first_capital) return previous < 0;
    if (casing == Casing::after_non_letters) return !is_cased(previous);
    return is_space(previous) || (previous < 0x80 && View("-({[<").find(char(previous)) != View::npos);
}

Value change_case(Context& c, const Value& string, Casing casing) {
    Value text = string_value("");
    int32_t previous = -1;
    for (size_t at = 0; at < string.size && is_running(c);) {
        const Character character = first_character(view(string).substr(at));
        const int32_t code = character.code < 0 ? 0xFFFD : character.code;
        const bool is_capital = wants_capital(casing, previous);
        const std::string changed = to_utf8(is_capital ? utf8proc_toupper(code) : utf8proc_tolower(code));
        append(c, &text, is_capital && code == U'ß' ? "SS" : changed, mark_at(string, at));
        previous = code;
        at += character.bytes;
    }
    return text;
}

template <Casing kCasing>
static Value recased(Context& c, const Value& self, const Arguments&) {
    return change_case(c, self, kCasing);
}

template <bool kStart, bool kEnd>
static Value strip(Context& c, const Value& self, const Arguments& a) {
    const bool has_set = is_given(argument(a, 0, "chars"));
    const View set = has_set ? view(string_argument(c, a, 0, "chars")) : "";
    const auto is_stripped = [&](View character) {
        return is_running(c) && (has_set ? find_text(c, set, character) != View::npos
                                         : is_space(first_character(character).code));
    };
    View text = view(self);
    while (kStart && !text.empty() && is_stripped(text.substr(0, first_character(text).bytes)))
        text.remove_prefix(first_character(text).bytes);
    while (kEnd && !text.empty() && is_stripped(text.substr(text.size() - last_character(text).bytes)))
        text.remove_suffix(last_character(text).bytes);
    spend(c, self.size - std::ssize(text));
    return substring(self, text);
}

// ---- Searching

// The part of a string between the positions that may follow a method's first argument.
static View searched_part(Context& c, const Value& self, const Arguments& a) {
    return view(
        slice_string(c, self, integer_argument(c, a, 1, "", 0), integer_argument(c, a, 2, "", INT64_MAX)));
}

template <bool kAtEnd>
static Value has_affix(Context& c, const Value& self, const Arguments& a) {
    const View text = searched_part(c, self, a);
    const Value given = argument(a, 0, "");
    for (const Value& affix :
         given.kind == Kind::tuple ? std::span(given.items, given.size) : std::span(&given, 1)) {
        if (!is_string(affix)) return refuse(c, "search a string for", affix);
        spend(c, 1 + affix.size / 64);
        if (!is_running(c)) break;
        if (kAtEnd ? text.ends_with(view(affix)) : text.starts_with(view(affix))) return boolean_value(true);
    }
    return boolean_value(false);
}

template <bool kAtEnd>
static Value remove_affix(Context& c, const Value& self, const Arguments& a) {
    const Value affix = string_argument(c, a, 0, "");
    if (!is_true(has_affix<kAtEnd>(c, self, {{&affix, 1}}))) return self;
    return substring(self, view(self).substr(kAtEnd ? 0 : affix.size, self.size - affix.size));
}

template <bool kFromEnd, bool kMustExist>
static Value find(Context& c, const Value& self, const Arguments& a) {
    const View text = searched_part(c, self, a);
    const size_t at = (kFromEnd ? find_last_text : find_text)(c, text, view(string_argument(c, a, 0, "")));
    if (at == View::npos) return kMustExist ? raise(c, "the substring is not there") : integer_value(-1);
    return integer_value(count_characters(c, view(self).substr(0, text.data() - self.bytes + at)));
}

static Value count(Context& c, const Value& self, const Arguments& a) {
    const Value text = substring(self, searched_part(c, self, a)), part = string_argument(c, a, 0, "");
    if (part.size == 0) return integer_value(count_characters(c, view(text)) + 1);
    return integer_value(int64_t(split(c, text, part, -1, false).size) - 1);
}

template <bool (*kHolds)(int32_t code)>
static Value all_characters(Context& c, const Value& self, const Arguments&) {
    View rest = view(self);
    while (!rest.empty() && is_running(c) && kHolds(first_character(rest).code))
        rest.remove_prefix(first_character(rest).bytes);
    spend(c, self.size - std::ssize(rest));
    return boolean_value(self.size > 0 && rest.empty());
}

static bool is_digit(int32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_ND; }
static bool is_letter(int32_t code) {
    return utf8proc_category(code) >= UTF8PROC_CATEGORY_LU && utf8proc_category(code) <= UTF8PROC_CATEGORY_LO;
}
static bool is_letter_or_digit(int32_t code) { return is_letter(code) || is_digit(code); }

template <Casing kCasing>
static Value has_case(Context& c, const Value& self, const Arguments&) {
    const Casing other = kCasing == Casing::lower ? Casing::upper : Casing::lower;
    return boolean_value(equal(c, self, change_case(c, self, kCasing)) &&
                         !equal(c, self, change_case(c, self, other)));
}

// ---- Formatting

Value percent_format(Context& c, const Value& string, std::span<const Value> values) {
    Value text = string_value("");
    View rest = view(string);
    for (size_t at = find_text(c, rest, "%"); at != View::npos && is_running(c);
         at = find_text(c, rest, "%")) {
        const char letter = at + 1 < rest.size() ? rest[at + 1] : ' ';
        append(c, &text, substring(string, rest.substr(0, letter == '%' ? at + 1 : at)));
        rest.remove_prefix(std::min(at + 2, rest.size()));
        if (letter == '%') continue;
        if (values.empty()) return raise(c, "a format has too few values");
        if (letter != 's' && letter != 'r' && (letter != 'd' || values[0].kind != Kind::integer))
            return raise(c, "a format may hold only %%s, %%r, and %%d for an integer");
        append(c, &text, letter == 'r' ? to_repr(c, values[0]) : to_string(c, values[0]));
        values = values.subspan(1);
    }
    append(c, &text, substring(string, rest));
    return values.empty() ? text : raise(c, "a format has too many values");
}

// str.format, for {}, {0} and {name}.
static Value brace_format(Context& c, const Value& self, const Arguments& a) {
    Value text = string_value("");
    View rest = view(self);
    spend(c, std::ssize(rest) / 4);
    size_t next_position = 0;
    for (size_t at = rest.find_first_of("{}"); at != View::npos && is_running(c);
         at = rest.find_first_of("{}")) {
        spend(c, 1 + std::ssize(a.named));
        const bool is_doubled = at + 1 < rest.size() && rest[at + 1] == rest[at];
        const size_t end = is_doubled ? at + 1 : rest.find('}', at + 1);
        if (!is_doubled && (rest[at] == '}' || end == View::npos))
            return raise(c, "a format has a lone brace");
        append(c, &text, substring(self, rest.substr(0, is_doubled ? at + 1 : at)));
        const View field = rest.substr(at + 1, end - at - 1);
        rest.remove_prefix(end + 1);
        if (is_doubled) continue;
        size_t position = field.empty() ? next_position : SIZE_MAX;
        next_position += field.empty();
        std::from_chars(field.data(), field.data() + field.size(), position);
        const Value value = argument(a, position, field, {.kind = Kind::macro});
        if (value.kind == Kind::macro || field.find_first_of(":!.[") != View::npos)
            return raise(c, "a format's field {%.*s} has no value, or is not supported", int(field.size()),
                         field.data());
        append(c, &text, to_string(c, value));
    }
    append(c, &text, substring(self, rest));
    return text;
}

static Value replace_method(Context& c, const Value& self, const Arguments& a) {
    return replace(c, self, string_argument(c, a, 0, ""), string_argument(c, a, 1, ""),
                   integer_argument(c, a, 2, "count", -1));
}

static Value join_method(Context& c, const Value& self, const Arguments& a) {
    return join(c, argument(a, 0, ""), self);
}

static Value splitlines(Context& c, const Value& self, const Arguments& a) {
    return split_lines(c, self, is_true(argument(a, 0, "keepends")));
}

constexpr NamedBuiltin kStringMethods[] = {
    {"strip", strip<true, true>},
    {"lstrip", strip<true, false>},
    {"rstrip", strip<false, true>},
    {"startswith", has_affix<false>},
    {"endswith", has_affix<true>},
    {"split", split_method<false>},
    {"rsplit", split_method<true>},
    {"splitlines", splitlines},
    {"partition", partition<false>},
    {"rpartition", partition<true>},
    {"removeprefix", remove_affix<false>},
    {"removesuffix", remove_affix<true>},
    {"replace", replace_method},
    {"join", join_method},
    {"format", brace_format},
    {"find", find<false, false>},
    {"rfind", find<true, false>},
    {"index", find<false, true>},
    {"rindex", find<true, true>},
    {"count", count},
    {"lower", recased<Casing::lower>},
    {"upper", recased<Casing::upper>},
    {"capitalize", recased<Casing::first_capital>},
    {"title", recased<Casing::after_non_letters>},
    {"islower", has_case<Casing::lower>},
    {"isupper", has_case<Casing::upper>},
    {"isspace", all_characters<is_space>},
    {"isdigit", all_characters<is_digit>},
    {"isalpha", all_characters<is_letter>},
    {"isalnum", all_characters<is_letter_or_digit>},
};

Builtin find_string_method(View name) { return find_builtin(kStringMethods, name); }

}  // namespace spillway::jinja
