// DeepSeek V4. The residual is a few hyper-connected streams. Attention has one vector for each position,
// both key and value for all heads: a layer sees a sliding window of them, and rows compressed from blocks
// of 4 (the best, by an indexer) or of 128 (all). The first layers choose their experts by token id.
#pragma once

#include "blocks/compressor.h"
#include "blocks/hyper_connection.h"
#include "blocks/indexer.h"
#include "blocks/rope.h"
#include "models/family.h"

namespace spillway::deepseek_v4 {

constexpr int64_t kIndexedRatio = 4;

struct Config {
    int64_t vocab, hidden, layers, max_context;  // hidden is D
    float eps;
    HyperConfig hyper;
    int64_t heads, head_dim, rope_cols;    // H, d
    int64_t q_rank, out_groups, out_rank;  // Q, G, O
    int64_t window;
    std::vector<int64_t> ratios;        // for each layer: 0, 4 or 128
    Rope window_rope, compressed_rope;  // for layers of ratio 0, and for the others
    IndexerConfig indexer;
    int64_t hash_layers, experts, expert_hidden, shared_experts;
    Routing routing;
    Activation activation;
    bool is_fp8, fp4_experts;  // how synthetic checkpoints are stored
};

struct Attention {
    Weight q_a, q_b;      // [Q, D], [H d, Q]
    Weight kv;            // [d, D]
    Weight out_a, out_b;  // [G O, H d / G], [D, G O]
    Vector q_norm, kv_norm, sinks;
    Ring window;
    Compressor compressor, index_compressor;
    IndexerQuery indexer;
};

struct Moe {
    Weight router;  // [experts, D]
    Vector bias;    // or
    const uint8_t* experts_of_token;
    std::vector<Expert> experts;
    Expert shared;
};

struct Layer {
    HyperConnection attention_connection, moe_connection;
    Vector attention_norm, moe_norm;
    Attention attention;
    Moe moe;
};

// Multi-token prediction: one more layer, which turns a position's streams and the next token into the next
// position's streams.
struct Mtp {
    Vector token_norm, hidden_norm;
    Weight token_project, hidden_project;  // [D, D]
    Ring hidden;                           // of width 0 without this head
};

// DSpark: a few layers fill in a block of positions at once. Their windows hold a projection of some of the
// model's own layers. A Markov term then ties each draft to the one before.
struct DsparkConfig {
    int64_t layers, block_rows, markov_rank;  // n, B, R; all 0 without this head
    int32_t noise_token;
    std::vector<int64_t> targets;
};

struct Dspark {
    DsparkConfig config;
    Weight project;  // [D, targets D]
    Vector norm;
    Weight markov_in, markov_out;  // [vocab, R]
    Weight confidence;             // [1, D + R]
};

struct Output {
    HyperConnection connection;
    Vector norm;
};

struct Weights {
    Config config;
    Weight embedding, head;  // [vocab, D]
    std::vector<Layer> layers;
    Output output;

    std::vector<Layer> draft_layers;
    Output draft_output;
    Mtp mtp;
    Dspark dspark;
};

Config read_config(const Fields& f);
Status resize_config(Json& config, int64_t layers, int64_t experts);
// `stored_layers` are those of the head in the checkpoint; 0 without one.
DsparkConfig read_dspark(const Fields& f, const Config& c, int64_t stored_layers);
void announce_head(Json& config, const Json& before);
Tensor forward(Step& s, const Weights& w);
DraftHead mtp_head();
DraftHead dspark_head(const DsparkConfig& c);

}  // namespace spillway::deepseek_v4
