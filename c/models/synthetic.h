// Random checkpoints in a family's published layout, for tests and benchmarks.
#pragma once

#include "models/model.h"

namespace spillway {

struct SyntheticSettings {
    int64_t layers = 0, experts = 0;  // 0: as the config has it
    uint64_t seed = 0;
    bool draft_head = false;
    int64_t ngram_rows = 0;  // the most for a head of an n-gram table; 0: few if the model is cut down
};

// `shape` is a name from models/, a config.json, or a folder that has one.
Status shape_open(const std::string& shape, ModelConfig* config);

// Writes config.json, the shards, and a tokenizer if the weights depend on one. `folder` must be new or
// empty, or hold an earlier synthetic checkpoint, which is replaced.
Status write_synthetic_model(Pool& pool, ModelConfig& config, const SyntheticSettings& settings,
                             const std::string& folder, const Monitor& monitor, int64_t* vocab);

}  // namespace spillway
