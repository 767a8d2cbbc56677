// Qwen3.8-Flash-Next, text only. Most layers have Gated DeltaNet, and the others gated attention over the
// pools of positions that an indexer picks. All have softmax-routed experts beside a gated shared one. The
// residual is a few streams, read through a gate for each channel, and some layers add rows of an n-gram
// table to them. Qwen3.5 and 3.6 MoE are the same with an ordinary residual, and with neither an indexer nor
// a table.
#pragma once

#include "blocks/indexer.h"
#include "blocks/moe.h"
#include "blocks/rope.h"
#include "models/family.h"
#include "tables/bind.h"

namespace spillway::qwen4 {

struct DeltaNetConfig {
    int64_t key_heads, value_heads, dim;  // Gk, Gv, g
    int64_t taps;
    bool gate_is_silu;         // rather than a sigmoid
    bool deals_heads = false;  // value head h uses key head h mod Gk, as in GGUF, and not h / (Gv / Gk)
};

struct NgramConfig {
    std::vector<int64_t> layers;  // counted from 1
    int64_t taps, dilation;
};

struct Config {
    int64_t vocab, hidden, layers, max_context;  // hidden is D
    float eps;
    int64_t streams, gate_rank;       // M, R; 0 for an ordinary residual
    std::vector<bool> has_attention;  // for each layer, and then for the draft layer
    DeltaNetConfig delta_net;
    int64_t heads, kv_heads, head_dim;  // H, Hk, d
    Rope rope;
    IndexerConfig indexer;  // J, E
    int64_t experts, expert_hidden, shared_hidden;
    Routing routing;
    NgramConfig ngrams;
    bool is_fp8;  // how synthetic checkpoints are stored
};

struct Connection {   // an ordinary residual has only the norm
    Vector norm;      // [M D]. It includes the 1 / M that the projections and the mean all apply
    Weight down, up;  // [R, M D], [M D, R]
    Weight inject;    // [M, M D]; without rows before a head
};

struct DeltaNet {
    Weight qkv;          // [(2 Gk + Gv) g, D]
    Weight gate;         // [Gv g, D]
    Weight decay, beta;  // [Gv, D]
    Weight out;          // [D, Gv g]
    Vector taps, a_log, decay_bias, norm;
    Ring history;
    Recurrent state;
};

struct Attention {
    Weight q;     // [H 2 d, D]: each head's query, and then its gate
    Weight k, v;  // [Hk d, D]
    Weight out;   // [D, H d]
    Vector q_norm, k_norm;
    Paged keys, values;

    Weight index;      // [(J + 1) E, D]: the indexer's queries, and then its key, unless that is
    Weight index_key;  // [E, D]
    Vector index_q_norm, index_k_norm;
    Ring open_pool;
    Paged index_keys;
};

struct Ngrams {
    NgramTable table;
    Weight key, value;                        // [M D, W], [D, W]; without rows in most layers
    Vector key_norm, stream_norm, conv_norm;  // [M D]
    Vector taps;
    Ring history;
};

struct Layer {
    Ngrams ngrams;
    Connection attention_connection, moe_connection;
    DeltaNet delta_net;  // or
    Attention attention;
    Mixture moe;
};

struct Weights {
    Config config;
    Weight embedding, head;     // [vocab, D]
    std::vector<Layer> layers;  // and then the draft layer
    Connection output;

    Mtp mtp;  // of the streams; with an ordinary residual, of its normed output
    Connection mtp_output;
};

Config read_config(const Fields& config);
Status resize_config(Json& config, int64_t layers, int64_t experts);
void announce_head(Json& config, const Json& before);
Tensor forward(Step& s, const Weights& w);
DraftHead draft_head();

}  // namespace spillway::qwen4
