#include <cmath>

#include "blocks/moe.h"
#include "models/kimi_k3/kimi_k3.h"

namespace spillway::kimi_k3 {

static ResidualMix bind_mix(Binder& b, const std::string& name, const Config& c) {
    if (!c.block_layers) return {};
    return {bind_gain(b, name + "_res_norm", c.hidden),
            bind_vector(b, name + "_res_proj.weight", {1, c.hidden}, {0, 0.5f / std::sqrt(float(c.hidden))})};
}

static Moe bind_moe(Binder& b, const std::string& prefix, const Config& c) {
    Moe w = {};
    w.router = bind_matrix(b, prefix + "gate", {c.experts, c.hidden}, kExact);
    w.bias = bind_vector(b, prefix + "gate.e_score_correction_bias", {c.experts}, {0, 0.02f}, true);
    if (c.latent) {
        w.to_latent = bind_matrix(b, prefix + "routed_expert_down_proj", {c.latent, c.hidden});
        w.from_latent = bind_matrix(b, prefix + "routed_expert_up_proj", {c.hidden, c.latent});
    }
    if (c.latent_norm) w.latent_norm = bind_gain(b, prefix + "routed_expert_norm", c.latent);
    w.experts =
        bind_experts(b, prefix + "experts.", c.experts, c.latent ? c.latent : c.hidden, c.expert_hidden,
                     {.gate = "w1", .up = "w3", .down = "w2"}, {c.packed_experts ? &kPackedMxfp4 : nullptr});
    if (c.shared_experts)
        w.shared = bind_mlp(b, prefix + "shared_experts.", c.hidden, c.shared_experts * c.expert_hidden);
    return w;
}

static Layer bind_layer(Binder& b, StateLayout& state, const Config& c, int64_t l) {
    const std::string prefix = strf("language_model.model.layers.%ld.", l);
    Layer w = {};
    w.attention_mix = bind_mix(b, prefix + "self_attention", c);
    w.attention_norm = bind_gain(b, prefix + "input_layernorm", c.hidden);
    if (c.uses_kda[l])
        w.kda = bind_kda(b, state, prefix + "self_attn.", c.kda, c.hidden);
    else
        w.mla = bind_mla(b, state, prefix + "self_attn.", c.mla, c.hidden);
    if (!c.uses_kda[l] && c.indexer.top_k)
        w.indexer = bind_indexer(b, state, prefix + "self_attn.indexer.", c.indexer, c.mla.q_rank, c.hidden);
    w.mlp_mix = bind_mix(b, prefix + "mlp", c);
    w.mlp_norm = bind_gain(b, prefix + "post_attention_layernorm", c.hidden);
    if (l < c.dense_layers)
        w.dense = bind_mlp(b, prefix + "mlp.", c.hidden, c.dense_hidden);
    else
        w.moe = bind_moe(b, prefix + "block_sparse_moe.", c);
    return w;
}

static void bind(const Fields& config, Binder& b, StateLayout& state, Network* network) {
    Weights w = {};
    const Config& c = w.config = read_config(config);
    if (!config.status->ok()) return;
    const HeadTie tie = {"language_model.model.embed_tokens", "language_model.lm_head",
                         boolean(sizes_of(config), "tie_word_embeddings", false)};
    w.embedding = bind_embedding(b, tie, {c.vocab, c.hidden});
    for (int64_t l = 0; l < c.layers; l++) w.layers.push_back(bind_layer(b, state, c, l));
    w.output_mix = bind_mix(b, "language_model.model.output_attn", c);
    w.output_norm = bind_gain(b, "language_model.model.norm", c.hidden);
    w.head = bind_head(b, tie, w.embedding);
    adopt<Weights, forward>(network, std::move(w));
}

constexpr std::string_view kModelTypes[] = {"kimi_k3", "kimi_k31"};

}  // namespace spillway::kimi_k3

constinit const spillway::Family spillway::kKimiK3 = {
    .name = "kimi_k3",
    .toggle = "K3",
    .model_types = kimi_k3::kModelTypes,
    .bind = kimi_k3::bind,
    .resize = kimi_k3::resize_config,
};
