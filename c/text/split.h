// Cutting text into the pieces within which BPE merges.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "base/status.h"

// Oniguruma's
struct re_pattern_buffer;
struct re_registers;
struct OnigMatchParamStruct;

namespace spillway {

struct FreePattern {
    void operator()(re_pattern_buffer* pattern) const;
};
using Pattern = std::unique_ptr<re_pattern_buffer, FreePattern>;

// `source` names the pattern in a message.
Status pattern_compile(std::string_view regex, const std::string& source, Pattern* pattern);

// In characters. A match keeps about 32 bytes for each one, for backtracking.
constexpr unsigned kLongestWord = 20'000'000;

struct Splitter {  // what one thread needs for matching
    std::unique_ptr<re_registers, void (*)(re_registers*)> match;
    std::unique_ptr<OnigMatchParamStruct, void (*)(OnigMatchParamStruct*)> limits;
    unsigned longest_word;  // in characters
};

Splitter make_splitter(unsigned longest_word = kLongestWord);

// Appends the matches in `text` and the gaps between them, in order. `text` is UTF-8, under 2 GiB.
Status pattern_split(Splitter& splitter, const Pattern& pattern, std::string_view text,
                     std::vector<std::string_view>* pieces);

// Moonshot's tokenizer cuts every 400,000 characters, and every 25,000 within a run of spaces or of
// other characters, before it applies its pattern.
std::vector<std::string_view> cut_long_runs(std::string_view text);

}  // namespace spillway
