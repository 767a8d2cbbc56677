// Tokenizer files for checkpoints with random weights.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace spillway {

// Whether so many ids can hold that type's tokenizer.
Status check_synthetic_vocab(std::string_view model_type, int64_t vocab_size);

// Writes, into an existing folder, a byte-level tokenizer whose ids are exactly [0, vocab_size): the
// 256 bytes, fillers, then the control tokens. "kimi_k3" gets tiktoken.model and needs 512 ids. Other
// types get tokenizer.json: GLM with its markers and a template in the manner of GLM-5 (273 ids), DeepSeek
// with its markers (263), and the rest with a ChatML template (259). All get tokenizer_config.json and
// generation_config.json.
Status write_synthetic_tokenizer(const std::string& folder, std::string_view model_type, int64_t vocab_size);

}  // namespace spillway
