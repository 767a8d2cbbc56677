#include "base/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <vector>

namespace spillway {

Character first_character(std::string_view text) {
    const auto lead = uint8_t(text[0]);
    if (lead < 0x80) return {lead, 1};
    int32_t code = 0;
    const auto bytes = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), text.size(), &code);
    return bytes > 0 ? Character{code, size_t(bytes)} : Character{-1, 1};
}

Character last_character(std::string_view text) {
    size_t bytes = 1;
    while (bytes < std::min<size_t>(text.size(), 4) && (text[text.size() - bytes] & 0xC0) == 0x80) bytes++;
    const Character c = first_character(text.substr(text.size() - bytes));
    return c.bytes == bytes ? c : Character{-1, 1};
}

std::string to_utf8(int32_t code) {
    uint8_t bytes[4];
    return {bytes, bytes + utf8proc_encode_char(code, bytes)};
}

size_t valid_utf8_bytes(std::string_view text) {
    size_t at = 0;
    while (at < text.size()) {
        const Character c = first_character(text.substr(at));
        if (c.code < 0) break;
        at += c.bytes;
    }
    return at;
}

static size_t announced_bytes(uint8_t lead) {
    if (lead < 0xC2 || lead > 0xF4) return 1;
    return lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

std::string take_characters(std::string* bytes, bool last) {
    std::string taken;
    std::string_view rest = *bytes;
    while (true) {
        const size_t valid = valid_utf8_bytes(rest);
        taken += rest.substr(0, valid);
        rest.remove_prefix(valid);
        if (rest.empty()) break;

        const size_t need = announced_bytes(rest[0]);
        size_t have = 1;
        while (have < std::min(need, rest.size()) && (rest[have] & 0xC0) == 0x80) have++;
        if (have < need && have == rest.size() && !last) break;
        taken += "\uFFFD";
        rest.remove_prefix(have);
    }
    bytes->erase(0, bytes->size() - rest.size());
    return taken;
}

bool is_space(int32_t code) {
    if (code <= 0x85) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ') || code == 0x85;
    const utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

std::string_view trim_start(std::string_view text) {
    while (!text.empty() && is_space(first_character(text).code))
        text.remove_prefix(first_character(text).bytes);
    return text;
}

std::string_view trim_end(std::string_view text) {
    while (!text.empty() && is_space(last_character(text).code))
        text.remove_suffix(last_character(text).bytes);
    return text;
}

bool is_word_character(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC;
}

bool is_printable(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_SO);
}

static int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc_map does the same, but orders a run of combining marks in quadratic time.
std::string to_nfc(std::string_view text) {
    if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return std::string(text);
    constexpr auto kNfc = utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    constexpr int kLongestDecomposition = 4;
    std::vector<int32_t> codes;
    while (!text.empty()) {
        const Character c = first_character(text);
        int32_t parts[kLongestDecomposition];
        const auto count = utf8proc_decompose_char(c.code, parts, kLongestDecomposition, kNfc, nullptr);
        codes.insert(codes.end(), parts, parts + count);
        text.remove_prefix(c.bytes);
    }
    for (auto marks = codes.begin(); marks != codes.end();) {
        marks = std::find_if(marks, codes.end(), combining_class);
        const auto end = std::find_if_not(marks, codes.end(), combining_class);
        std::stable_sort(marks, end,
                         [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
        marks = end;
    }
    codes.push_back(0);  // composing writes UTF-8 over the codes, and a NUL after it
    const auto bytes = utf8proc_reencode(codes.data(), codes.size() - 1, kNfc);
    return {reinterpret_cast<const char*>(codes.data()), size_t(bytes)};
}

std::string fold_case_and_marks(std::string_view text) {
    constexpr auto kOptions = utf8proc_option_t(UTF8PROC_COMPAT | UTF8PROC_DECOMPOSE | UTF8PROC_STRIPMARK);
    constexpr int kLongestDecomposition = 18;
    std::string folded;
    while (!text.empty()) {
        const Character c = first_character(text);
        int32_t parts[kLongestDecomposition];
        const auto count = utf8proc_decompose_char(c.code, parts, kLongestDecomposition, kOptions, nullptr);
        for (int i = 0; i < count; i++) folded += to_utf8(utf8proc_tolower(parts[i]));
        text.remove_prefix(c.bytes);
    }
    return folded;
}

size_t overlap_bytes(std::string_view text, std::string_view word) {
    size_t bytes = std::min(text.size(), word.size());
    while (!text.ends_with(word.substr(0, bytes))) bytes--;
    return bytes;
}

}  // namespace spillway
