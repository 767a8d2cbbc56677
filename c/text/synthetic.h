// Tokenizer files for checkpoints with random weights.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace spillway {

// Fails unless `vocab_size` suits a synthetic tokenizer for that model type.
Status check_synthetic_vocab(std::string_view model_type, int64_t vocab_size);

// Writes, into an existing folder, a byte-level tokenizer whose ids are exactly [0, vocab_size): the
// 256 bytes, fillers, then the control tokens of that type's chat format, or else of ChatML. Kimi gets
// tiktoken.model and needs 512 ids. The others get tokenizer.json, and a template unless their format is
// built in. All get tokenizer_config.json and generation_config.json.
Status write_synthetic_tokenizer(const std::string& folder, std::string_view model_type, int64_t vocab_size);

}  // namespace spillway
