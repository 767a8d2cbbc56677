#include <nlohmann/json.hpp>

#include "models/kimi_k3/kimi_k3.h"

namespace spillway::kimi_k3 {

static Activation read_activation(const Fields& f) {
    const std::string name = text(f, "hidden_act", "silu");
    expect(f, name == "situ" || name == "silu", "hidden_act", "must be situ or silu");
    if (name == "silu") return {};
    return {float(number(f, "activation_situ_beta", 1e-3, 1e6, 1)),
            float(number(f, "activation_situ_linear_beta", 1e-3, 1e6, 0))};
}

// The two lists count layers from 1.
static std::vector<bool> read_layer_kinds(const Fields& linear, int64_t layers) {
    std::vector<bool> uses_kda = listed_layers(linear, "kda_layers", layers, 1);
    for (const int64_t number : integers(linear, "full_attn_layers", 1, kMaxLayers))
        expect(linear, number > layers || !uses_kda[number - 1], "full_attn_layers",
               strf("and kda_layers both hold %ld", number));
    return uses_kda;
}

static void read_experts(const Fields& f, Config& c) {
    c.experts = integer(f, "num_experts", 1, kMaxExperts);
    c.expert_hidden = integer(f, "moe_intermediate_size", 1, kMaxWidth);
    c.shared_experts = integer(f, "num_shared_experts", 0, kMaxWidth / c.expert_hidden, 0);
    c.latent = integer(f, "routed_expert_hidden_size", 1, kMaxWidth, 0);
    c.latent_norm = c.latent && boolean(f, "latent_moe_use_norm", false);
    c.routing = {.scoring = Scoring::sigmoid,
                 .top_k = integer(f, "num_experts_per_token", 1, c.experts),
                 .normalize = boolean(f, "moe_renormalize", true),
                 .scale = float(number(f, "routed_scaling_factor", 1e-6, 1e6, 1))};
    c.routing.normalize &= c.routing.top_k > 1;  // a lone expert keeps its score as its weight
    c.packed_experts = has(f, "quantization_config");
    expect(f, text(f, "moe_router_activation_func", "sigmoid") == "sigmoid", "moe_router_activation_func",
           "must be sigmoid");
    integer(f, "num_expert_group", 1, 1, 1);
    integer(f, "moe_layer_freq", 1, 1, 1);
}

// Engines disagree on the epsilons of the three norms. These are vLLM's.
static void read_indexer(const Fields& f, Config& c) {
    expect(f, has(f, "dsa_config"), "dsa_config", "is missing");
    expect(f, c.mla.q_rank > 0, "q_lora_rank", "is missing");
    const Fields dsa = section(f, "dsa_config");
    c.indexer = indexer_config(dsa, 0, "index_num_heads");
    c.indexer.key_eps = c.mla.eps = c.eps;
    std::vector<bool> lacks_indexer = listed_layers(dsa, "dsa_layers", c.layers, 1);
    lacks_indexer.flip();
    expect(dsa, lacks_indexer == c.uses_kda, "dsa_layers", "must equal linear_attn_config.full_attn_layers");
    integer(dsa, "index_rope_dim", 0, 0, 0);
    integer(dsa, "index_topk_freq", 1, 1, 1);
    expect(dsa, text(dsa, "index_k_norm_type") == "layernorm", "index_k_norm_type", "must be layernorm");
}

Config read_config(const Fields& config) {
    const Fields f = sizes_of(config);
    Config c = {};
    c.vocab = integer(f, "vocab_size", 1, kMaxVocab);
    c.hidden = integer(f, "hidden_size", 1, kMaxWidth);
    c.layers = integer(f, "num_hidden_layers", 1, kMaxLayers);
    c.max_context = integer(f, "max_position_embeddings", 1, kMaxContext, 4096);
    c.eps = float(number(f, "rms_norm_eps", 1e-30, 1, 1e-6));
    c.block_layers = integer(f, "attn_res_block_size", 1, kMaxLayers, 0);
    c.activation = read_activation(f);
    c.dense_layers = integer(f, "first_k_dense_replace", 0, kMaxLayers, 0);
    c.dense_hidden = c.dense_layers ? integer(f, "intermediate_size", 1, kMaxWidth) : 0;
    read_experts(f, c);

    const Fields linear = section(f, "linear_attn_config");
    c.kda = kda_config(linear, c.eps);
    c.uses_kda = read_layer_kinds(linear, c.layers);
    c.mla = mla_config(f);
    c.mla.output_gate = boolean(f, "mla_use_output_gate", false) ? "g_proj" : nullptr;
    c.mla.eps = 1e-6f;  // whatever rms_norm_eps says
    expect(f, boolean(f, "mla_use_nope", false), "mla_use_nope", "must be true");
    if (text(config, "model_type") == "kimi_k31")
        read_indexer(f, c);
    else
        expect(f, !has(f, "dsa_config"), "dsa_config", "belongs to the model_type kimi_k31");
    return c;
}

Status resize_config(Json& config, int64_t layers, int64_t experts) {
    if (layers) {
        config["num_hidden_layers"] = layers;
        keep_numbers(config["linear_attn_config"], layers + 1, {"kda_layers", "full_attn_layers"});
        if (config.contains("dsa_config")) keep_numbers(config["dsa_config"], layers + 1, {"dsa_layers"});
    }
    if (experts) set_experts(config, "num_experts", "num_experts_per_token", experts);
    return {};
}

}  // namespace spillway::kimi_k3
