// DeepSeek V4. The residual is a few hyper-connected streams. Attention has one vector for each position,
// both key and value for all heads: a layer sees a sliding window of them, and rows compressed from blocks
// of 4 (the best, by an indexer) or of 128 (all). The first layers choose their experts by token id.
//
// V4.1 has blocks of 1 and 2, all behind an indexer. Only a few layers compress and select, and those above
// them use their rows and selections. A sublayer reads the streams as the one before it has decided, and some
// layers first add rows of an n-gram table (Engram) to them.
#pragma once

#include "blocks/compressor.h"
#include "blocks/hyper_connection.h"
#include "blocks/indexer.h"
#include "blocks/moe.h"
#include "blocks/rope.h"
#include "models/family.h"
#include "tables/bind.h"

namespace spillway::deepseek_v4 {

struct LayerKind {
    int64_t ratio;    // of the compressed rows that it attends to; 0 if there are none
    bool compresses;  // it makes those rows, or else takes them from the last layer that did
    bool selects;     // likewise its selection
};

// One of V4.1's indexers also lists the best blocks of rows, and those above it choose only among these.
struct Candidates {
    int64_t layer = kMaxLayers;
    int64_t blocks = 0, block_rows = 0;
};

struct Config {
    bool is_v41;
    int64_t vocab, hidden, layers, max_context;  // hidden is D
    float eps;
    HyperConfig hyper;
    int64_t heads, head_dim, rope_cols;    // H, d
    int64_t q_rank, out_groups, out_rank;  // Q, G, O
    int64_t window;
    std::vector<LayerKind> kinds;       // for each layer
    int64_t listed_draft_layers;        // that compress_ratios has beyond those
    Rope window_rope, compressed_rope;  // for layers of ratio 0, and for the others
    IndexerConfig indexer;
    Candidates candidates;
    int64_t hash_layers, experts, expert_hidden, shared_experts;
    Routing routing;
    Activation activation;
    bool is_fp8, fp4_experts;  // how synthetic checkpoints are stored
};

struct Attention {
    LayerKind kind;
    Weight q_a, q_b;      // [Q, D], [H d, Q]
    Weight kv;            // [d, D]
    Weight out_a, out_b;  // [G O, H d / G], [D, G O]
    Vector q_norm, kv_norm, sinks;
    Ring window;
    Paged rows, keys;  // which may be a lower layer's; keys only if it attends to a selection
    Compressor compressor;
    Compressor index_compressor;  // or, in V4.1,
    Weight row_to_key;            // [index dim, d]
    Vector key_norm;
    IndexerQuery indexer;
};

struct Engram {
    NgramTable table;
    Weight project;  // [(M + 1) D, the table's columns]: keys and a value; without rows in most layers
    Vector stream_gain, key_gain;  // [M, D]
};

struct Layer {
    HyperConnection attention_connection, moe_connection;
    Vector attention_norm, moe_norm;
    Engram engram;
    Attention attention;
    Mixture moe;
};

// DSpark: a few layers fill in a block of positions at once. Their windows hold a projection of some of the
// model's own layers. A Markov term then ties each draft to the one before.
struct DsparkConfig {
    int64_t layers, block_rows, markov_rank;  // n, B, R; all 0 without this head
    int32_t noise_token;
    std::vector<int64_t> targets;
    int64_t experts, top_k;
};

struct Dspark {
    DsparkConfig config;
    Weight project;  // [D, targets D]
    Vector norm;
    Weight markov_in, markov_out;  // [vocab, R]
    Weight confidence;             // [1, D + R]
};

struct Output {
    HyperConnection connection;  // V4.1 has none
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

Config read_config(const Fields& config);
Status resize_config(Json& config, int64_t layers, int64_t experts);
// `stored_layers` are those of the head in the checkpoint; 0 without one.
DsparkConfig read_dspark(const Fields& f, const Config& c, int64_t stored_layers);
void announce_head(Json& config, const Json& before);

// forward.cpp

struct Residual {  // what passes from layer to layer
    Tensor streams;
    Tensor pre = {};  // V4.1: how the next sublayer reads them; at first, it reads the first alone
    Selection selection = {}, candidates = {};
};

Tensor forward(Step& s, const Weights& w);
// The rows of a DSpark block see all `block_rows` of one another.
void run_layer(Step& s, Residual& r, const Layer& w, const Config& c, int64_t block_rows = 0);
// Only what the layer keeps of these rows. Returns its window's.
Tensor cache_layer(Step& s, const Residual& r, const Layer& w, const Config& c);
Recent window_rows(Step& s, const Tensor& x, const Attention& w, const Config& c);
// The streams as one, before the norm.
Tensor read_residual(Step& s, const Residual& r, const HyperConnection& w, const Config& c);

// drafts.cpp

// DSpark reads the mean of the streams at each of its target layers.
void tap(Step& s, const Tensor& taps, const Tensor& streams, const Weights& w, int64_t l);
void inform_head(Step& s, const Tensor& taps, const Tensor& streams, const Weights& w);
DraftHead draft_head(const Weights& w);

}  // namespace spillway::deepseek_v4
