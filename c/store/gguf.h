// One GGUF file: mapped, with every count, offset and extent of its header checked against the file.
#pragma once

#include <optional>

#include "base/json.h"
#include "format/weight.h"
#include "store/shard.h"

namespace spillway {

constexpr int64_t kMaxGgufKeys = 4096, kMaxGgufValues = 8'000'000, kMaxGgufTensors = 100'000;
constexpr int64_t kMaxGgufNameBytes = 1024, kMaxGgufAlignment = 1 << 20;

// The lists of a tokenizer are most of a header, and only the tokenizer needs them.
enum class GgufLists { all, no_vocabulary };

// `metadata` becomes an object with the file's keys, or null if the file ends within its header. A file that
// is merely short is no failure here, so that the caller can name all such files at once.
Status gguf_open(const std::string& path, GgufLists lists, Shard* shard, Json* metadata);
// The metadata alone. A header that is cut short fails.
Status read_gguf_metadata(const std::string& path, GgufLists lists, Json* metadata);

// Of a tensor's dtype, such as "Q4_K" or "BF16"; none for integers.
std::optional<Format> gguf_format(std::string_view dtype);

}  // namespace spillway
