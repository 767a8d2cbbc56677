// What a Tokenizer holds, and the loaders that fill it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/split.h"

namespace spillway {

constexpr int64_t kTiktokenControls = 256;  // the ids after the last rank

// What ByteLevel means by use_regex.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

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
Status load_tokenizer_gguf(const std::string& path, TokenizerTables* tables);
bool gguf_has_tokenizer(const std::string& path);  // of a kind that is supported

// ---- What the loaders share. `source` names the file in a message.

// Kimi's pattern, and tiktoken's way of merging.
Status use_kimi_splits(TokenizerTables* tables);

Status add_byte_level_token(Vocabulary* vocabulary, int64_t id, std::string_view token_text,
                            const std::string& source);

using AddedById = std::map<int64_t, AddedToken>;

// Those that are marked special become control tokens, and so do the markers of the model's chat format.
Status add_controls(const std::string& folder, const std::string& source, AddedById& added,
                    TokenizerTables* tables);
// Call it after the vocabulary is loaded. An added word that the vocabulary lacks gets an id and its text,
// but no merge can produce it.
void add_words(const AddedById& added, TokenizerTables* tables);

bool split_merge(std::string_view both, std::string_view* left, std::string_view* right);  // "left right"
// A merge that takes or makes a control token is left out. False if it names a token that does not exist.
bool add_merge(Vocabulary* vocabulary, int32_t rank, std::string_view left, std::string_view right);

}  // namespace spillway
