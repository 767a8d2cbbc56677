#include "text/split.h"

#include <oniguruma.h>

#include "base/unicode.h"

namespace spillway {

void FreePattern::operator()(re_pattern_buffer* pattern) const { onig_free(pattern); }

static std::string error_text(int code, OnigErrorInfo* info) {
    OnigUChar message[ONIG_MAX_ERROR_MESSAGE_LEN];
    onig_error_code_to_str(message, code, info);
    return reinterpret_cast<const char*>(message);
}

Status pattern_compile(std::string_view regex, const std::string& source, Pattern* pattern) {
    OnigEncoding utf8 = ONIG_ENCODING_UTF8;
    [[maybe_unused]] static const int once = onig_initialize(&utf8, 1);

    const auto* begin = reinterpret_cast<const OnigUChar*>(regex.data());
    OnigRegex compiled = nullptr;
    OnigErrorInfo info = {};
    const int code = onig_new(&compiled, begin, begin + regex.size(), ONIG_OPTION_NONE, utf8,
                              ONIG_SYNTAX_ONIGURUMA, &info);
    if (code != ONIG_NORMAL)
        return fail("%s is not a valid pattern: %s", source.c_str(), error_text(code, &info).c_str());
    pattern->reset(compiled);
    return {};
}

Splitter make_splitter(unsigned longest_word) {
    Splitter splitter = {{onig_region_new(), [](OnigRegion* region) { onig_region_free(region, 1); }},
                         {onig_new_match_param(), onig_free_match_param},
                         longest_word};
    onig_set_match_stack_limit_size_of_match_param(splitter.limits.get(), longest_word);
    return splitter;
}

Status pattern_split(Splitter& splitter, const Pattern& pattern, std::string_view text,
                     std::vector<std::string_view>* pieces) {
    const auto& [match, limits, longest_word] = splitter;
    // Oniguruma's default retry limit is a constant, which a long run of spaces exceeds, and it applies to
    // each starting point separately. This one grows with the text and covers the whole search.
    const size_t retries = 100'000 + 64 * text.size();
    onig_set_retry_limit_in_match_of_match_param(limits.get(), retries);
    onig_set_retry_limit_in_search_of_match_param(limits.get(), retries);
    const auto* begin = reinterpret_cast<const OnigUChar*>(text.data());
    const auto* end = begin + text.size();
    size_t done = 0;
    const auto cut_at = [&](size_t at) {
        if (at > done) pieces->push_back(text.substr(done, at - done));
        done = at;
    };
    for (size_t from = 0; from < text.size();) {
        const int found = onig_search_with_param(pattern.get(), begin, end, begin + from, end, match.get(),
                                                 ONIG_OPTION_NONE, limits.get());
        if (found == ONIG_MISMATCH) break;
        if (found == ONIGERR_MATCH_STACK_LIMIT_OVER)
            return fail("the text has a word or a run of spaces of over %u characters", longest_word);
        if (found < 0)
            return fail("cannot split the text into words: %s", error_text(found, nullptr).c_str());
        cut_at(found);
        cut_at(match->end[0]);
        const bool empty = done == size_t(found) && done < text.size();
        from = empty ? done + first_character(text.substr(done)).bytes : done;
    }
    cut_at(text.size());
    return {};
}

std::vector<std::string_view> cut_long_runs(std::string_view text) {
    constexpr int64_t kChunkCharacters = 400'000, kRunCharacters = 25'000;
    std::vector<std::string_view> pieces;
    size_t start = 0;
    int64_t run = 0;
    bool in_spaces = false;
    for (size_t at = 0, index = 0; at < text.size(); index++) {
        const Character c = first_character(text.substr(at));
        if (is_space(c.code) != in_spaces) {
            in_spaces = !in_spaces;
            run = 0;
        }
        if (run == kRunCharacters || (index > 0 && index % kChunkCharacters == 0)) {
            pieces.push_back(text.substr(start, at - start));
            start = at;
            run = 0;
        }
        run++;
        at += c.bytes;
    }
    pieces.push_back(text.substr(start));
    return pieces;
}

}  // namespace spillway
