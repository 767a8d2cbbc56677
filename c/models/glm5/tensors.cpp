#include "blocks/moe.h"
#include "models/glm5/glm5.h"

namespace spillway::glm5 {

static Indexer bind_indexer(Binder& b, StateLayout& state, const std::string& prefix, const Config& c,
                            Listed listed) {
    const IndexerConfig& i = c.indexer;
    return {
        .query = {bind_matrix(b, prefix + "wq_b", {i.heads * i.dim, c.mla.q_rank}, listed),
                  bind_matrix(b, prefix + "weights_proj", {i.heads, c.hidden}, kExact)},
        .key = bind_matrix(b, prefix + "wk", {i.dim, c.hidden}, listed),
        .key_gain = bind_gain(b, prefix + "k_norm", i.dim),
        .key_bias = bind_vector(b, prefix + "k_norm.bias", {i.dim}, {0, 0.1f}),
        .keys = declare_paged(state, 1, i.dim),
    };
}

static Layer bind_layer(Binder& b, StateLayout& state, const Config& c, int64_t l) {
    const std::string prefix = strf("model.layers.%ld.", l), mlp = prefix + "mlp.";
    const Listed listed = {c.is_fp8 ? &kScaleInvFp8 : nullptr};
    Layer w = {};
    w.attention_norm = bind_gain(b, prefix + "input_layernorm", c.hidden);
    w.mla = bind_mla(b, state, prefix + "self_attn.", c.mla, c.hidden, listed);
    if (c.has_indexer[l]) w.indexer = bind_indexer(b, state, prefix + "self_attn.indexer.", c, listed);
    w.mlp_norm = bind_gain(b, prefix + "post_attention_layernorm", c.hidden);
    if (!c.has_experts[l]) {
        w.mlp = bind_mlp(b, mlp, c.hidden, c.dense_hidden, {}, listed);
        return w;
    }
    w.router = bind_matrix(b, mlp + "gate", {c.experts, c.hidden}, kExact);
    w.bias = bind_vector(b, mlp + "gate.e_score_correction_bias", {c.experts}, {0, 0.02f}, true);
    w.experts = bind_experts(b, mlp + "experts.", c.experts, c.hidden, c.expert_hidden, {}, listed);
    if (c.shared_experts)
        w.mlp =
            bind_mlp(b, mlp + "shared_experts.", c.hidden, c.shared_experts * c.expert_hidden, {}, listed);
    return w;
}

static Mtp bind_mtp(Binder& b, StateLayout& state, const Config& c) {
    const std::string prefix = strf("model.layers.%ld.", c.layers);
    state.revises_last_row = true;
    return {
        .token_norm = bind_gain(b, prefix + "enorm", c.hidden),
        .hidden_norm = bind_gain(b, prefix + "hnorm", c.hidden),
        .output_norm = bind_gain(b, prefix + "shared_head.norm", c.hidden),
        .project = bind_matrix(b, prefix + "eh_proj", {c.hidden, 2 * c.hidden}),
        .layer = bind_layer(b, state, c, c.layers),
        .hidden = declare_hint(state, c.hidden),
    };
}

static void bind(const Fields& config, Binder& b, StateLayout& state, Network* network) {
    Weights w = {};
    const Config& c = w.config = read_config(config);
    if (!config.status->ok()) return;
    const HeadTie tie = {"model.embed_tokens", "lm_head", boolean(config, "tie_word_embeddings", false)};
    w.embedding = bind_embedding(b, tie, {c.vocab, c.hidden});
    for (int64_t l = 0; l < c.layers; l++) w.layers.push_back(bind_layer(b, state, c, l));
    w.output_norm = bind_gain(b, "model.norm", c.hidden);
    w.head = bind_head(b, tie, w.embedding);
    if (state.with_draft_head && integer(config, "num_nextn_predict_layers", 0, kMaxLayers, 0) > 0) {
        w.mtp = bind_mtp(b, state, c);
        network->head = mtp_head();
    }
    adopt<Weights, forward>(network, std::move(w));
}

constexpr std::string_view kModelTypes[] = {"glm_moe_dsa", "deepseek_v32", "glm4_moe_lite"};

}  // namespace spillway::glm5

constinit const spillway::Family spillway::kGlm5 = {
    .name = "glm5",
    .toggle = "GLM5",
    .model_types = glm5::kModelTypes,
    .config_section = nullptr,
    .bind = glm5::bind,
    .resize = glm5::resize_config,
    .announce_head = glm5::announce_head,
};
