#include "jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/unicode.h"

namespace spillway::jinja {

namespace {

struct Lexer {
    std::string_view source, rest;
    std::vector<Token>& tokens;
    int line = 1;
};

}  // namespace

static std::string_view take(Lexer& l, size_t bytes) {
    const std::string_view taken = l.rest.substr(0, bytes);
    l.line += int(std::ranges::count(taken, '\n'));
    l.rest.remove_prefix(taken.size());
    return taken;
}

static void skip_spaces(Lexer& l) { take(l, l.rest.size() - trim_start(l.rest).size()); }

static void emit(Lexer& l, TokenKind kind, std::string_view text) {
    l.tokens.push_back({kind, std::string(text), l.line});
}

static bool is_digit(char c) { return c >= '0' && c <= '9'; }
static bool is_name_byte(char c) { return uint8_t(c) >= 0x80 || is_word_character(c); }

// Takes the text up to a tag at offset `at`, less the white space that the tag strips, and the tag's opening.
static void take_text_before_tag(Lexer& l, size_t at) {
    const bool starts_line = l.rest.data() == l.source.data() || l.rest.data()[-1] == '\n';
    const char sign = at + 2 < l.rest.size() ? l.rest[at + 2] : ' ';
    std::string_view text = l.rest.substr(0, at);
    const size_t last_line = text.rfind('\n') + 1;
    const bool is_indent = (last_line > 0 || starts_line) && trim_start(text.substr(last_line)).empty();
    if (sign == '-')
        text = trim_end(text);
    else if (sign != '+' && l.rest[at + 1] != '{' && is_indent)
        text = text.substr(0, last_line);
    if (!text.empty()) emit(l, TokenKind::text, text);
    take(l, at + (sign == '-' || sign == '+' ? 3 : 2));
}

// The length of a tag's closing at the start of `text`, with its sign; 0 if there is none.
static size_t closing_bytes(std::string_view text, std::string_view closing) {
    const size_t sign = text.starts_with('-') || (text.starts_with('+') && closing != "}}") ? 1 : 0;
    return text.substr(sign).starts_with(closing) ? sign + 2 : 0;
}

static void take_closing(Lexer& l, std::string_view closing, bool trims_newline) {
    const char sign = take(l, closing_bytes(l.rest, closing))[0];
    if (sign == '-') skip_spaces(l);
    if (sign != '+' && trims_newline && l.rest.starts_with('\n')) take(l, 1);
}

static Status take_numeric_escape(Lexer& l, int base, size_t digits, std::string* text) {
    uint32_t code = 0;
    const std::string_view number = l.rest.substr(0, digits);
    const size_t taken =
        std::from_chars(number.data(), number.data() + number.size(), code, base).ptr - number.data();
    if ((base == 16 && taken != digits) || code > 0x10FFFF)
        return fail("line %d: a string has a broken escape", l.line);
    take(l, taken);
    *text += to_utf8(code >= 0xD800 && code < 0xE000 ? 0xFFFD : int32_t(code));
    return {};
}

// Follows a backslash, which stays if Python knows no such escape.
static Status take_escape(Lexer& l, std::string* text) {
    constexpr std::string_view kLetters = "ntrabfv\\'\"", kMeanings = "\n\t\r\a\b\f\v\\'\"";
    if (l.rest[0] >= '0' && l.rest[0] <= '7') return take_numeric_escape(l, 8, 3, text);
    const char letter = take(l, 1)[0];
    if (letter == 'x' || letter == 'u' || letter == 'U')
        return take_numeric_escape(l, 16, letter == 'x' ? 2 : letter == 'u' ? 4 : 8, text);
    if (const size_t known = kLetters.find(letter); known != kLetters.npos)
        *text += kMeanings[known];
    else if (letter != '\n')
        *text += {'\\', letter};
    return {};
}

static Status take_string(Lexer& l) {
    const int line = l.line;
    const char quote = take(l, 1)[0];
    std::string text;
    while (!l.rest.starts_with(quote)) {
        if (l.rest.size() < 2) return fail("line %d: a string has no end", line);
        const char c = take(l, 1)[0];
        if (c == '\\')
            TRY(take_escape(l, &text));
        else
            text += c;
    }
    take(l, 1);
    emit(l, TokenKind::string, text);
    return {};
}

static void take_number(Lexer& l) {
    const auto at = [&](size_t i) { return i < l.rest.size() ? l.rest[i] : ' '; };
    const auto end_of_digits = [&](size_t i) {
        while (is_digit(at(i)) || (at(i) == '_' && is_digit(at(i + 1)))) i++;
        return i;
    };
    const size_t whole = end_of_digits(0);
    size_t end = whole;
    if (l.rest.data()[-1] != '.') {  // content.0.1 holds two indexes
        if (at(end) == '.' && is_digit(at(end + 1))) end = end_of_digits(end + 1);
        const size_t exponent = end + (at(end + 1) == '-' || at(end + 1) == '+' ? 2 : 1);
        if ((at(end) == 'e' || at(end) == 'E') && is_digit(at(exponent))) end = end_of_digits(exponent);
    }
    std::string digits(take(l, end));
    std::erase(digits, '_');
    emit(l, end == whole ? TokenKind::integer : TokenKind::real, digits);
}

static void take_word(Lexer& l) {
    size_t bytes = std::ranges::find_if_not(l.rest, is_name_byte) - l.rest.begin();
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="})
        if (l.rest.starts_with(pair)) bytes = 2;
    emit(l, TokenKind::word, take(l, std::max<size_t>(bytes, 1)));
}

static Status take_code(Lexer& l, bool is_block) {
    const std::string_view closing = is_block ? "%}" : "}}";
    const int line = l.line;
    emit(l, is_block ? TokenKind::open_block : TokenKind::open_output, is_block ? "{%" : "{{");
    int64_t open_braces = 0;
    for (skip_spaces(l); open_braces > 0 || closing_bytes(l.rest, closing) == 0; skip_spaces(l)) {
        if (l.rest.empty()) return fail("line %d: a tag has no %s", line, closing.data());
        const char c = l.rest[0];
        open_braces += (c == '{') - (c == '}');
        if (c == '\'' || c == '"')
            TRY(take_string(l));
        else if (is_digit(c))
            take_number(l);
        else
            take_word(l);
    }
    emit(l, TokenKind::close, closing);
    take_closing(l, closing, is_block);
    return {};
}

// Whether `text` is the rest of a block tag that holds only this word.
static bool is_lone_word(std::string_view text, std::string_view word) {
    text = trim_start(text);
    return text.starts_with(word) && closing_bytes(trim_start(text.substr(word.size())), "%}") > 0;
}

static void take_lone_word(Lexer& l, std::string_view word, bool trims_newline) {
    skip_spaces(l);
    take(l, word.size());
    skip_spaces(l);
    take_closing(l, "%}", trims_newline);
}

static Status take_raw(Lexer& l) {
    take_lone_word(l, "raw", false);
    for (size_t at = l.rest.find("{%"); at != l.rest.npos; at = l.rest.find("{%", at + 2)) {
        const std::string_view tag = l.rest.substr(at + 2);
        if (!is_lone_word(tag.substr(tag.starts_with('-') || tag.starts_with('+') ? 1 : 0), "endraw"))
            continue;
        take_text_before_tag(l, at);
        take_lone_word(l, "endraw", true);
        return {};
    }
    return fail("line %d: raw has no endraw", l.line);
}

static Status take_comment(Lexer& l) {
    const size_t end = l.rest.find("#}");
    if (end == l.rest.npos) return fail("line %d: a comment has no #}", l.line);
    take(l, end > 0 && closing_bytes(l.rest.substr(end - 1), "#}") > 0 ? end - 1 : end);
    take_closing(l, "#}", true);
    return {};
}

// Every line ending becomes LF, and the last one is dropped.
static std::string with_plain_newlines(std::string_view source) {
    std::string plain;
    for (size_t i = 0; i < source.size(); i++)
        if (!source.substr(i).starts_with("\r\n")) plain += source[i] == '\r' ? '\n' : source[i];
    if (plain.ends_with('\n')) plain.pop_back();
    return plain;
}

Status tokenize(std::string_view source, std::vector<Token>* tokens) {
    const std::string plain = with_plain_newlines(source);
    Lexer l = {plain, plain, *tokens};
    if (const size_t valid = valid_utf8_bytes(plain); valid < plain.size()) {
        take(l, valid);
        return fail("line %d: the text is not UTF-8", l.line);
    }
    for (size_t at = 0; at + 1 < l.rest.size();) {
        const char kind = l.rest[at] == '{' ? l.rest[at + 1] : ' ';
        if (kind != '{' && kind != '%' && kind != '#') {
            at++;
            continue;
        }
        take_text_before_tag(l, at);
        at = 0;
        if (kind == '#')
            TRY(take_comment(l));
        else
            TRY(kind == '%' && is_lone_word(l.rest, "raw") ? take_raw(l) : take_code(l, kind == '%'));
    }
    if (!l.rest.empty()) emit(l, TokenKind::text, take(l, l.rest.size()));
    emit(l, TokenKind::end, "the end of the template");
    return {};
}

}  // namespace spillway::jinja
