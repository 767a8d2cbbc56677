// Added tokens: those that are matched in a text as whole strings, before the rest is split and merged.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace spillway {

struct AddedToken {
    std::string text;
    int32_t id = 0;
    bool control = true;
    bool normalized = false;   // it is looked for after the normalizer has run
    bool single_word = false;  // it does not count inside a word
    bool takes_left_spaces = false, takes_right_spaces = false;
};

struct AddedTokens {
    std::vector<AddedToken> sorted;  // by text
    std::bitset<256> first_bytes;
};

AddedTokens index_added_tokens(std::vector<AddedToken> tokens);

// Whether an added token that is not marked special is a marker of the chat format all the same, as
// <think> and <｜User｜> are, rather than a word that a fine-tune added.
bool is_marker(std::string_view token_text, std::string_view chat_template, std::string_view tag_suffix);

// The suffix of Hy4's tags: ":opensource" for "<｜hy_start:opensource｜>", and empty for any other token.
std::string_view tag_suffix_from(std::string_view token_text);
std::string with_tag_suffix(std::string_view tag, std::string_view suffix);

struct AddedMatch {
    size_t begin, end;  // with the spaces that it takes
    int32_t id;
};

// The first token from offset `from` on, and the longest there; if there is none, `begin` is the text's size.
// Control tokens count only with `controls`, and never on a byte that is set in `text_only`.
AddedMatch find_added_token(const AddedTokens& tokens, std::string_view text, size_t from, bool controls,
                            std::span<const uint8_t> text_only);

}  // namespace spillway
