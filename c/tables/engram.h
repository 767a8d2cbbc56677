// The two parts of Engram's hash that no tensor holds.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"

namespace spillway {

// For each id of the folder's tokenizer. Tokens that differ only in case, accents or blanks share a class,
// and classes are numbered as they first appear.
Status token_classes(const std::string& folder, std::vector<int32_t>* classes, int64_t* count);

// Odd numbers that NumPy's default generator draws from a seed that depends on the layer.
void engram_multipliers(int64_t layer, int64_t class_count, std::span<uint64_t> multipliers);

}  // namespace spillway
