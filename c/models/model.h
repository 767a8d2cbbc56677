// A checkpoint folder, bound to its family's forward pass.
#pragma once

#include "models/family.h"

namespace spillway {

constexpr const Family* kFamilies[] = {&kKimiK3, &kGlm5, &kHy4, &kDeepseekV4, &kQwen4, &kLlama};

struct Model {
    const Family* family = nullptr;
    std::string model_type;
    bool is_synthetic = false;
    int64_t weight_bytes = 0;  // of the tensors that the forward pass uses, except n-gram tables
    int64_t ngram_bytes = 0;   // of n-gram tables
    int64_t small_bytes = 0;   // of RAM, for vectors and copied scales
    Checkpoint checkpoint;
    Recoding recoding;                        // until open_recoded, which must come before the model runs
    std::vector<std::vector<float>> vectors;  // the small weights
    StateLayout state;
    Network network;
    Status draft_head;  // why the head that the config announces is not used
};

// A config.json that belongs to a supported family; another architecture is refused by name.
struct ModelConfig {
    std::unique_ptr<Json, void (*)(Json*)> json = {nullptr, nullptr};
    std::string source;  // names it in messages
    const Family* family = nullptr;
    std::string model_type;
};

Status config_from(const Json& json, const std::string& source, ModelConfig* config);
Status config_open(const std::string& folder, ModelConfig* config);

// Binds the config's tensors, from the binder's checkpoint or into its listing.
Status bind_network(const ModelConfig& config, Binder& binder, StateLayout& state, Network* network);

// Maps the shards in `folder` and checks every tensor that the model uses. Without a folder, or with only the
// headers of GGUF files, the model has its shapes alone: it can be planned, but not run. `state` says how
// state is to be kept.
Status model_open(const ModelConfig& config, const std::string& folder, const StateLayout& state,
                  Model* model, const WeightFormats& formats = {});

}  // namespace spillway
