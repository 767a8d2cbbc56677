#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "models/llama/llama.h"

namespace spillway::llama {

// Granite spells it one way, and Qwen3 either.
static const char* experts_key(bool has_local) { return has_local ? "num_local_experts" : "num_experts"; }

static void read_experts(const Fields& f, bool is_granite, Config& c) {
    c.experts = integer(f, experts_key(has(f, "num_local_experts")), 1, kMaxExperts);
    c.stacked_experts = is_granite;
    c.routing = {.scoring = Scoring::softmax,
                 .top_k = integer(f, "num_experts_per_tok", 1, c.experts),
                 .normalize = is_granite || boolean(f, "norm_topk_prob", false),
                 .scale = 1};
    integer(f, "decoder_sparse_step", 1, 1, 1);
    expect(f, integers(f, "mlp_only_layers", 0, kMaxLayers).empty(), "mlp_only_layers", "must be empty");
}

Config read_config(const Fields& f) {
    const std::string type = text(f, "model_type");
    const bool is_granite = type.starts_with("granite"), is_qwen = type.starts_with("qwen3");
    const auto multiplier = [&](const char* key) {
        return is_granite ? float(number(f, key, 1e-9, 1e9, 1)) : 1;
    };
    Config c = {};
    c.vocab = integer(f, "vocab_size", 1, kMaxVocab);
    c.hidden = integer(f, "hidden_size", 1, kMaxWidth);
    c.layers = integer(f, "num_hidden_layers", 1, kMaxLayers);
    c.max_context = integer(f, "max_position_embeddings", 1, kMaxContext);
    c.heads = integer(f, "num_attention_heads", 1, 512);
    c.kv_heads = integer(f, "num_key_value_heads", 1, c.heads, c.heads);
    expect(f, c.heads % c.kv_heads == 0, "num_key_value_heads", "must divide num_attention_heads");
    c.head_dim = integer(f, "head_dim", 2, kMaxKeyWidth, type == "qwen3" ? 128 : c.hidden / c.heads);
    expect(f, c.head_dim % 2 == 0 && c.head_dim >= 2 && c.head_dim <= kMaxKeyWidth, "head_dim",
           strf("is %ld; it must be even, from 2 to %ld", c.head_dim, kMaxKeyWidth));
    c.mlp_hidden =
        integer(f, type == "qwen3_moe" ? "moe_intermediate_size" : "intermediate_size", 1, kMaxWidth);
    if (type.ends_with("moe")) read_experts(f, is_granite, c);
    c.qk_norm = is_qwen;
    c.tied_head = boolean(f, "tie_word_embeddings", false);
    c.eps = float(number(f, "rms_norm_eps", 1e-30, 1, 1e-6));
    c.embedding_scale = multiplier("embedding_multiplier");
    c.attention_scale = is_granite ? multiplier("attention_multiplier") : 1 / std::sqrt(float(c.head_dim));
    c.residual_scale = multiplier("residual_multiplier");
    c.logit_scale = 1 / multiplier("logits_scaling");
    c.rope = make_rope(std::min(c.head_dim, kMaxKeyWidth), rope_theta(f), rope_section(f), f);
    c.attention_scale *= c.rope.magnitude * c.rope.magnitude;  // every column of queries and keys is turned
    c.max_context = std::clamp(c.rope.context, c.max_context, kMaxContext);
    for (const Fields& where : {f, rope_section(f)}) number(where, "partial_rotary_factor", 1, 1, 1);

    expect(f, text(f, "hidden_act", "silu") == "silu", "hidden_act", "must be silu");
    for (const char* key : {"attention_bias", "mlp_bias", "use_sliding_window"})
        expect(f, !boolean(f, key, false), key, "is true, which is not supported");
    for (const std::string& kind : texts(f, "layer_types"))
        expect(f, kind == "full_attention", "layer_types", "may hold only full_attention");
    return c;
}

Status resize_config(Json& config, int64_t layers, int64_t experts) {
    keep_layers(config, layers, {"layer_types"});
    if (!experts) return {};
    const char* key = experts_key(config.contains("num_local_experts"));
    if (!config.contains(key)) return wrong_usage("--experts: this model has no routed experts");
    set_experts(config, key, "num_experts_per_tok", experts);
    return {};
}

}  // namespace spillway::llama
