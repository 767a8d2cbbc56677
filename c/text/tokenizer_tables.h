// What a Tokenizer holds, and the two loaders that fill it.
#pragma once

#include <string>
#include <vector>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/split.h"

namespace spillway {

constexpr int64_t kTiktokenControls = 256;  // the ids after the last rank

// In the order in which text passes through them.
struct TokenizerTables {
    AddedTokens added;  // the control tokens, and the words that are found in the text as it is given
    bool nfc = false;
    AddedTokens normalized_words;
    bool cuts_long_runs = false;
    std::vector<Pattern> patterns;  // each splits the pieces of the one before
    Vocabulary vocabulary;
    std::string tag_suffix;
    std::vector<int32_t> first_ids, last_ids;  // the post-processor's
};

Status load_tiktoken(const std::string& folder, TokenizerTables* tables);
Status load_tokenizer_json(const std::string& folder, TokenizerTables* tables);

}  // namespace spillway
