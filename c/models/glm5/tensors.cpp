#include "models/glm5/glm5.h"

namespace spillway::glm5 {

struct Names {
    const char* model;                                           // the prefix of all but the head
    const char *attention_connection, *feed_forward_connection;  // within a layer
    const char* mtp_output_norm;
};

static Names names_of(const Config& c) {
    if (c.variant == Variant::hy4)
        return {"model.", "hc_attn_layer.hc_pre.hc", "hc_mlp_layer.hc_pre.hc", "final_layernorm"};
    return {c.variant == Variant::glm5_next ? "model.language_model." : "model.", "hc_attn", "hc_ffn",
            "shared_head.norm"};
}

static std::string layer_prefix(const Config& c, int64_t l) {
    if (c.variant == Variant::hy4 && l == c.layers) return "model.mtp_layers.0.";
    return strf("%slayers.%ld.", names_of(c).model, l);
}

static Mixture bind_mixture(Binder& b, const std::string& prefix, const Config& c, bool has_experts) {
    const Listed listed = {c.packing};
    Mixture w = {c.routing, c.activation, c.shared_activation};
    if (!has_experts) {
        w.shared = bind_mlp(b, prefix, c.hidden, c.dense_hidden, {}, listed);
        return w;
    }
    w.router = bind_matrix(b, prefix + "gate", {c.experts, c.hidden}, kExact);
    w.bias = bind_vector(b, prefix + "gate.e_score_correction_bias", {c.experts}, {0, 0.02f}, true);
    w.experts =
        bind_experts_of_either_layout(b, prefix + "experts.", c.experts, c.hidden, c.expert_hidden, listed,
                                      c.variant == Variant::hy4 && c.packing != &kWeightScaleFp8);
    if (c.shared_experts)
        w.shared =
            bind_mlp(b, prefix + "shared_experts.", c.hidden, c.shared_experts * c.expert_hidden, {}, listed);
    return w;
}

static Layer bind_layer(Binder& b, StateLayout& state, const Config& c, int64_t l) {
    const std::string prefix = layer_prefix(c, l), attention = prefix + "self_attn.";
    const auto bind_sublayer = [&](const char* connection, const char* norm) {
        const bool has_streams = c.hyper.streams > 0 && l < c.layers;
        return Sublayer{has_streams ? bind_hyper_connection(b, prefix + connection, c.hyper, c.hidden)
                                    : HyperConnection{},
                        bind_gain(b, prefix + norm, c.hidden)};
    };
    Layer w = {};
    w.attention = bind_sublayer(names_of(c).attention_connection, "input_layernorm");
    if (c.uses_kda[l])
        w.kda = bind_kda(b, state, attention, c.kda, c.hidden);
    else
        w.mla = bind_mla(b, state, attention, c.mla, c.hidden, {c.packing});
    if (c.has_indexer[l])
        w.indexer = bind_indexer(b, state, attention + "indexer.", c.indexer, c.mla.q_rank, c.hidden,
                                 {c.variant == Variant::glm5_next ? nullptr : c.packing});
    w.feed_forward = bind_sublayer(names_of(c).feed_forward_connection, "post_attention_layernorm");
    w.mixture = bind_mixture(b, prefix + "mlp.", c, c.has_experts[l]);
    return w;
}

static void bind_mtp(Binder& b, StateLayout& state, Weights& w) {
    const Config& c = w.config;
    const std::string prefix = layer_prefix(c, c.layers);
    state.revises_last_row = true;
    w.mtp.token_norm = bind_gain(b, prefix + "enorm", c.hidden);
    w.mtp.hidden_norm = bind_gain(b, prefix + "hnorm", c.hidden);
    w.mtp_output_norm = bind_gain(b, prefix + names_of(c).mtp_output_norm, c.hidden);
    w.mtp.project = bind_matrix(b, prefix + "eh_proj", {c.hidden, 2 * c.hidden});
    w.layers.push_back(bind_layer(b, state, c, c.layers));
    w.mtp.hidden = declare_hint(state, c.hidden);
}

static void bind(const Fields& config, Binder& b, StateLayout& state, Network* network) {
    Weights w = {};
    const Config& c = w.config = read_config(config);
    if (!config.status->ok()) return;
    const std::string model = names_of(c).model, embedding = model + "embed_tokens";
    const HeadTie tie = {embedding.c_str(), "lm_head", ties_head(config)};
    w.embedding = bind_embedding(b, tie, {c.vocab, c.hidden});
    for (int64_t l = 0; l < c.layers; l++) w.layers.push_back(bind_layer(b, state, c, l));
    if (c.variant == Variant::hy4)
        w.output.connection = bind_hyper_connection(b, "model.hc_head.hc_head", c.hyper, c.hidden, false);
    w.output.norm = bind_gain(b, model + "norm", c.hidden);
    w.head = bind_head(b, tie, w.embedding);
    if (state.with_draft_head &&
        integer(sizes_of(config), "num_nextn_predict_layers", 0, kMaxLayers, 0) > 0) {
        bind_mtp(b, state, w);
        network->head = draft_head();
    }
    adopt<Weights, forward>(network, std::move(w));
}

constexpr std::string_view kGlmTypes[] = {"glm_moe_dsa", "deepseek_v32", "glm4_moe_lite", "glm5_next"};
constexpr std::string_view kHy4Types[] = {"hy_v4", "hy_v4_vl"};

static constexpr Family family(const char* name, const char* toggle,
                               std::span<const std::string_view> model_types) {
    return {name, toggle, model_types, bind, resize_config, announce_head};
}

}  // namespace spillway::glm5

constinit const spillway::Family spillway::kGlm5 = glm5::family("glm5", "GLM5", glm5::kGlmTypes);
constinit const spillway::Family spillway::kHy4 = glm5::family("hy4", "HY4", glm5::kHy4Types);
