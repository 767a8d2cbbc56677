// The little Unicode that tokenizers and chat formats need.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace spillway {

struct Character {
    int32_t code;  // negative if the bytes are not UTF-8
    size_t bytes;  // at least 1
};

// `text` is not empty.
Character first_character(std::string_view text);
Character last_character(std::string_view text);
std::string to_utf8(int32_t code);
// The length of the longest prefix that is UTF-8.
size_t valid_utf8_bytes(std::string_view text);

// Removes and returns all of *bytes but a last character that more bytes could complete. With `last`,
// none will come. What is not UTF-8 becomes U+FFFD.
std::string take_characters(std::string* bytes, bool last);

// The length of the longest end of `text` that `word` starts with.
size_t overlap_bytes(std::string_view text, std::string_view word);

// As Python's str.isspace and str.strip, in which the vendors' formats are defined.
bool is_space(int32_t code);
std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);
inline std::string_view trim_spaces(std::string_view text) { return trim_start(trim_end(text)); }
// A letter, a mark, a digit or an underscore.
bool is_word_character(int32_t code);
// As Python's str.isprintable.
bool is_printable(int32_t code);

// `text` is UTF-8.
std::string to_nfc(std::string_view text);
// NFKD without its marks, and then each character's lower case.
std::string fold_case_and_marks(std::string_view text);

}  // namespace spillway
