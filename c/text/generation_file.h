// Where a model says how to sample, and which tokens end an answer.
#pragma once

#include "base/json.h"

namespace spillway {

// generation_config.json, or what a GGUF file says in its place. As in transformers, config.json serves if a
// folder has none, and then `is_own` is false. `json` is an empty object if that is missing too.
Status read_generation_file(const std::string& folder, std::string* path, Json* json, bool* is_own);

// In the keys of generation_config.json.
Json gguf_generation_config(const Json& metadata);

}  // namespace spillway
