// GLM-5 and DeepSeek V3.2: latent attention over the past positions that an indexer picks, then
// sigmoid-routed experts beside a shared one. Some layers reuse the picks of the layer below.
// GLM-4.7-Flash is the same network without an indexer.
#pragma once

#include "blocks/indexer.h"
#include "blocks/mla.h"
#include "models/family.h"

namespace spillway::glm5 {

struct Config {
    int64_t vocab, hidden, layers, max_context;  // hidden is D
    float eps;
    MlaConfig mla;
    IndexerConfig indexer;  // top_k is 0 if there is none
    bool indexer_interleaves;
    std::vector<bool> has_indexer, has_experts;  // for each layer, and then for the draft layer
    int64_t dense_hidden, experts, expert_hidden, shared_experts;
    Routing routing;
    bool is_fp8;  // how synthetic checkpoints are stored
};

struct Indexer {
    IndexerQuery query;
    Weight key;  // [dim, D]
    Vector key_gain, key_bias;
    Paged keys;
};

struct Layer {
    Vector attention_norm, mlp_norm;
    Mla mla;
    Indexer indexer;
    Weight router;  // [experts, D]
    Vector bias;
    std::vector<Expert> experts;
    Expert mlp;  // dense, or shared
};

// Multi-token prediction: one more layer, which turns a position's normed output and the next token into the
// next position's.
struct Mtp {
    Vector token_norm, hidden_norm, output_norm;
    Weight project;  // [D, 2 D]
    Layer layer;
    Ring hidden;  // of width 0 if there is no head
};

struct Weights {
    Config config;
    Weight embedding, head;  // [vocab, D]
    std::vector<Layer> layers;
    Vector output_norm;
    Mtp mtp;
};

Config read_config(const Fields& f);
Status resize_config(Json& config, int64_t layers, int64_t experts);
void announce_head(Json& config, const Json& before);
Tensor forward(Step& s, const Weights& w);
DraftHead mtp_head();

}  // namespace spillway::glm5
