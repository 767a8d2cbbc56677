// Whether a checkpoint will run, judged before its shards are downloaded.
#pragma once

#include "models/model.h"

namespace spillway {

// Fails, naming the scheme, if the config announces a quantisation that no format here reads.
Status check_quantization(const ModelConfig& config);
// How a config that announces NVFP4, or FP8 without blocks, stores the routed experts; else null.
const Packing* listed_expert_packing(const ModelConfig& config);

// `folder` has the config and, if there is one, the index of the shards that are named.
Status preflight(const std::string& folder, const std::vector<std::string>& shards);

}  // namespace spillway
