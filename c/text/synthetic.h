// Tokenizer files for checkpoints with random weights.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace spillway {

// Writes, into an existing folder, a byte-level tokenizer whose ids are exactly [0, vocab_size): the
// 256 bytes, fillers, then the control tokens. "kimi_k3" gets tiktoken.model and needs 512 ids; any
// other type gets tokenizer.json with a ChatML template and needs 259. Both get tokenizer_config.json
// and generation_config.json.
Status write_synthetic_tokenizer(const std::string& folder, std::string_view model_type, int64_t vocab_size);

}  // namespace spillway
