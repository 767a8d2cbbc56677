// Which release of DeepSeek V4 a folder holds. From 0731 on the efforts are worded otherwise, and
// config.json does not say so.
#pragma once

#include <string>

#include "base/status.h"

namespace spillway {

// By the text of the vendor's encoder if the folder has it, else by the model's name, else by its draft head.
// A GGUF file has that text in its template.
Status has_revised_efforts(const std::string& folder, bool* is_revised);

}  // namespace spillway
