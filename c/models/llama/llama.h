// Llama and its near relatives: grouped-query attention with rotary positions, then a SwiGLU MLP or a
// mixture of them. Qwen3 adds norms on queries and keys; Granite adds four constant multipliers.
#pragma once

#include "blocks/rope.h"
#include "models/family.h"

namespace spillway::llama {

struct Config {
    int64_t vocab, hidden, layers, max_context;  // hidden is D
    int64_t heads, kv_heads, head_dim;           // H, G, d
    int64_t mlp_hidden;
    int64_t experts;       // 0 for a dense model
    bool stacked_experts;  // a layer's experts are stored as two tensors
    Routing routing;
    bool qk_norm, tied_head;
    float eps, embedding_scale, attention_scale, residual_scale, logit_scale;
    Rope rope;
    bool rope_interleaves;  // the rows of q and k have been reordered so that each pair is adjacent
};

struct Layer {
    Vector attention_norm, mlp_norm;  // [D]
    Weight q, k, v, out;              // [H d, D], [G d, D], [G d, D], [D, H d]
    Vector q_norm, k_norm;            // [d]
    Paged keys, values;
    Weight router;                // [experts, D]
    std::vector<Expert> experts;  // one, if dense
};

struct Weights {
    Config config;
    Weight embedding, head;  // [vocab, D]
    std::vector<Layer> layers;
    Vector output_norm;
};

Config read_config(const Fields& f);
Status resize_config(Json& config, int64_t layers, int64_t experts);
Tensor forward(Step& s, const Weights& w);

}  // namespace spillway::llama
