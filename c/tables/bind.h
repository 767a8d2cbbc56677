// The n-gram tables of a config, bound to their tensors. Problems are left in the Fields and the Binder.
#pragma once

#include "base/json.h"
#include "store/binder.h"
#include "tables/table.h"

namespace spillway {

// Keys that only a config translated from GGUF metadata has. A published checkpoint keeps these values in its
// tensors or its tokenizer.
constexpr const char *kHeadSizesKey = "ngram_heads_vocab_sizes", *kMultipliersKey = "layer_multipliers",
                     *kClassesKey = "engram_token_map";

// Qwen's: one for each prefix, which ends with "ple_embedding.". `is_fp8` is how they are listed.
std::vector<NgramTable> bind_ple_tables(const Fields& config, Binder& binder,
                                        std::span<const std::string> prefixes, bool is_fp8);

// DeepSeek's: one for each of engram_layer_ids. The classes come from the checkpoint's tokenizer.
std::vector<NgramTable> bind_engram_tables(const Fields& config, Binder& binder);

// For synthetic checkpoints. Edits a valid config so that a head has about `most_rows` rows at most, and
// the tables' sizes agree with its layers.
void resize_tables(Json& config, int64_t most_rows);

// Whether the config states the number of token classes. If so, count_token_classes must set it from the
// synthetic tokenizer.
bool has_token_classes(const Json& config);
Status count_token_classes(const std::string& folder, Json& config);

}  // namespace spillway
