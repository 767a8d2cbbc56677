// What a model's folder says about generating. Its end tokens are read with the chat format.
#pragma once

#include "base/json.h"
#include "engine/api.h"

namespace spillway {

// Temperature, top-k, top-p and min-p, where `f` has them.
void read_sampling(const Fields& f, Sampling& sampling);

// Applies generation_config.json, or as transformers does config.json if there is none. A setting that would
// change the answer and is not implemented is refused by name.
Status read_generation_config(const std::string& folder, Sampling* sampling, int64_t* max_new_tokens);

}  // namespace spillway
