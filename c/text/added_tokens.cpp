#include "text/added_tokens.h"

#include <algorithm>

#include "base/unicode.h"
#include "text/markers.h"
#include "text/tokenizer.h"

namespace spillway {

AddedTokens index_added_tokens(std::vector<AddedToken> tokens) {
    AddedTokens index = {std::move(tokens), {}};
    std::ranges::sort(index.sorted, {}, &AddedToken::text);
    for (const AddedToken& token : index.sorted) index.first_bytes.set(uint8_t(token.text[0]));
    return index;
}

std::string_view tag_suffix_from(std::string_view token_text) {
    if (!token_text.starts_with(kHy4StartName) || !token_text.ends_with(kHy4StartEnd)) return {};
    token_text.remove_prefix(kHy4StartName.size());
    token_text.remove_suffix(kHy4StartEnd.size());
    return token_text.find_first_of(" ?*[]") == token_text.npos ? token_text
                                                                : "";  // those would break patterns
}

std::string with_tag_suffix(std::string_view tag, std::string_view suffix) {
    return std::string(tag).insert(tag.size() - tag.ends_with('>'), suffix);
}

bool is_marker(std::string_view token_text, std::string_view chat_template, std::string_view tag_suffix) {
    const auto holds = [&](std::string_view part) { return token_text.find(part) != token_text.npos; };
    if (holds("<|") || holds("|>") || holds("｜") || holds("dsml:")) return true;
    if (std::ranges::count(kGlmMarkers, token_text) > 0) return true;
    if (!tag_suffix.empty() && token_text.ends_with(with_tag_suffix(">", tag_suffix))) return true;
    const bool is_tag = token_text.find_first_of("<>[]") != token_text.npos;
    return is_tag && chat_template.find(token_text) != chat_template.npos;
}

static bool is_whole_word(std::string_view text, size_t begin, size_t end) {
    return (begin == 0 || !is_word_character(last_character(text.substr(0, begin)).code)) &&
           (end == text.size() || !is_word_character(first_character(text.substr(end)).code));
}

// Narrows the sorted list one byte at a time. A token that ends at that byte comes first in what is left.
static const AddedToken* longest_at(const AddedTokens& tokens, std::string_view text, size_t at,
                                    bool controls, std::span<const uint8_t> text_only) {
    const AddedToken* longest = nullptr;
    std::span<const AddedToken> candidates = tokens.sorted;
    for (size_t i = 0; at + i < text.size() && !candidates.empty(); i++) {
        const auto byte = [&](const AddedToken& token) { return uint8_t(token.text[i]); };
        const auto next = uint8_t(text[at + i]);
        candidates = {std::ranges::lower_bound(candidates, next, {}, byte),
                      std::ranges::upper_bound(candidates, next, {}, byte)};
        controls = controls && (text_only.empty() || text_only[at + i] == 0);
        if (candidates.empty() || candidates[0].text.size() > i + 1) continue;
        if (controls || !candidates[0].control) longest = candidates.data();
        candidates = candidates.subspan(1);
    }
    return longest;
}

AddedMatch find_added_token(const AddedTokens& tokens, std::string_view text, size_t from, bool controls,
                            std::span<const uint8_t> text_only) {
    for (size_t at = from; at < text.size() && !tokens.sorted.empty(); at++) {
        if (!tokens.first_bytes[uint8_t(text[at])]) continue;
        const AddedToken* token = longest_at(tokens, text, at, controls, text_only);
        if (!token) continue;
        AddedMatch match = {at, at + token->text.size(), token->id};
        if (token->single_word && !is_whole_word(text, match.begin, match.end)) continue;
        if (token->takes_left_spaces) match.begin = from + trim_end(text.substr(from, at - from)).size();
        if (token->takes_right_spaces) match.end = text.size() - trim_start(text.substr(match.end)).size();
        return match;
    }
    return {text.size(), text.size(), kNoToken};
}

}  // namespace spillway
