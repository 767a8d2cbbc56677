// Text to token ids and back, for byte-level BPE in tiktoken's layout or Hugging Face's.
// Threads may share a loaded Tokenizer.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace spillway {

constexpr int32_t kNoToken = -1;

struct TokenizerTables;
struct FreeTokenizerTables {
    void operator()(TokenizerTables* tables) const;
};

// The tables stay where they are when a Tokenizer moves.
struct Tokenizer {
    std::unique_ptr<TokenizerTables, FreeTokenizerTables> tables;  // null until loaded
};

bool has_tokenizer(const std::string& folder);
// Reads tiktoken.model and tokenizer_config.json if the folder has the former, else tokenizer.json. A GGUF
// file has its own.
Status tokenizer_load(const std::string& folder, Tokenizer* tokenizer);

struct EncodeOptions {
    // Whether the spelling of a control token is that token, as in a prompt that the caller formatted.
    bool controls = false;
    // Empty, or a byte for each of the text's: where it is not 0, no control token is read.
    std::span<const uint8_t> text_only = {};
    // Adds what the post-processor puts around a text, such as Llama 3's first token, unless that is there.
    bool frame = false;
    // A character that the vocabulary cannot spell becomes U+FFFD instead of an error.
    bool replace_unknown = false;
    // Encoding may stop, without failing, once *ids is longer than this. The ids are then incomplete, and
    // only show that the text is too long.
    int64_t max_ids = INT64_MAX;
};

// Appends the ids of `text`. By default a control token's string is ordinary text, so no text can forge
// one. Fails, with *ids untouched, unless the text is UTF-8.
Status encode(const Tokenizer& tokenizer, std::string_view text, std::vector<int32_t>* ids,
              const EncodeOptions& options = {});

// May be part of a character. Empty if the id has no token; a control token gives its string.
std::string_view token_bytes(const Tokenizer& tokenizer, int32_t id);
bool is_control(const Tokenizer& tokenizer, int32_t id);
// kNoToken if no control token is spelled so. The suffix that Hy4's tags have may be left out.
int32_t find_control(const Tokenizer& tokenizer, std::string_view token_text);
// The string of that token, or else the text as it is.
std::string_view control_text(const Tokenizer& tokenizer, std::string_view token_text);
// The highest id plus one. A model's vocabulary may be padded beyond it.
int32_t token_count(const Tokenizer& tokenizer);

}  // namespace spillway
