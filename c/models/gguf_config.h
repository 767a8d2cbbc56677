// The config.json that a GGUF file's metadata stands for.
#pragma once

#include "base/json.h"

namespace spillway {

// An architecture, a setting or a tensor that no family implements is refused by name.
Status gguf_config(const std::string& path, Json* config);

}  // namespace spillway
