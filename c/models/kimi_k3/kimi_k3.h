// Kimi K3, text only. Each layer attends with KDA or with gated MLA, then runs a mixture of experts in a
// narrower latent space. Layers read the residual stream by attention over depth. Positions are encoded
// nowhere: order reaches the model through KDA alone. In K3.1 an indexer picks the positions that MLA attends
// to.
#pragma once

#include "blocks/indexer.h"
#include "blocks/kda.h"
#include "blocks/mla.h"
#include "models/family.h"

namespace spillway::kimi_k3 {

struct Config {
    int64_t vocab, hidden, layers, max_context;  // hidden is D
    float eps;
    int64_t block_layers;  // layers in a block of the residual stream; 0 for an ordinary residual
    std::vector<bool> uses_kda;
    KdaConfig kda;
    MlaConfig mla;
    IndexerConfig indexer;
    Activation activation;
    int64_t dense_layers, dense_hidden;
    int64_t experts, expert_hidden, shared_experts;
    int64_t latent;  // Z; 0 if the experts read the hidden state itself
    bool latent_norm;
    Routing routing;
    bool packed_experts;  // how synthetic checkpoints store them
};

struct ResidualMix {
    Vector norm, query;  // [D]
};

struct Moe {
    Weight router;                  // [experts, D]
    Vector bias;                    // [experts]
    Weight to_latent, from_latent;  // [Z, D], [D, Z]
    Vector latent_norm;             // [Z]
    std::vector<Expert> experts;
    Expert shared;
};

struct Layer {
    ResidualMix attention_mix, mlp_mix;
    Vector attention_norm, mlp_norm;
    Kda kda;  // or
    Mla mla;
    Indexer indexer;
    Expert dense;  // or
    Moe moe;
};

struct Weights {
    Config config;
    Weight embedding, head;  // [vocab, D]
    std::vector<Layer> layers;
    ResidualMix output_mix;
    Vector output_norm;
};

Config read_config(const Fields& config);
Status resize_config(Json& config, int64_t layers, int64_t experts);
Tensor forward(Step& s, const Weights& w);

}  // namespace spillway::kimi_k3
