// GLM-5 and DeepSeek V3.2: latent attention over the past positions that an indexer picks, then
// sigmoid-routed experts beside a shared one. Some layers reuse the picks of the layer below. The relatives:
//   GLM-4.7-Flash  has no indexer.
//   GLM-5.3-Flash  has hyper-connections, KDA in most layers, an indexer over pooled positions, and no rope.
//   Hy4            has hyper-connections whose streams never mix, and a gate and a sink in attention.
#pragma once

#include "blocks/hyper_connection.h"
#include "blocks/indexer.h"
#include "blocks/kda.h"
#include "blocks/mla.h"
#include "blocks/moe.h"
#include "models/family.h"

namespace spillway::glm5 {

enum class Variant { glm5, glm5_next, hy4 };

struct Config {
    Variant variant;
    int64_t vocab, hidden, layers, max_context;  // hidden is D
    float eps;
    HyperConfig hyper;  // without streams for an ordinary residual, which the draft layer always has
    KdaConfig kda;
    MlaConfig mla;
    IndexerConfig indexer;
    bool indexer_interleaves;
    std::vector<bool> uses_kda, has_indexer, has_experts;  // for each layer, and then for the draft layer
    int64_t dense_hidden, experts, expert_hidden, shared_experts;
    Routing routing;
    Activation activation, shared_activation;  // a dense MLP has the latter
    const Packing* packing;                    // how synthetic checkpoints are stored
};

struct Sublayer {
    HyperConnection connection;  // without rows for an ordinary residual
    Vector norm;
};

struct Layer {
    Sublayer attention, feed_forward;
    Kda kda;  // or
    Mla mla;
    Indexer indexer;
    Mixture mixture;
};

struct Weights {
    Config config;
    Weight embedding, head;     // [vocab, D]
    std::vector<Layer> layers;  // and then the draft layer
    Sublayer output;            // without a connection, the streams' mean is read

    Mtp mtp;  // of a position's normed output
    Vector mtp_output_norm;
};

Config read_config(const Fields& config);
Status resize_config(Json& config, int64_t layers, int64_t experts);
void announce_head(Json& config, const Json& before);
Tensor forward(Step& s, const Weights& w);
DraftHead draft_head();

}  // namespace spillway::glm5
