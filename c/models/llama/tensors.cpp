#include "blocks/moe.h"
#include "models/llama/llama.h"

namespace spillway::llama {

static Layer bind_layer(Binder& b, StateLayout& state, const Config& c, int64_t l) {
    const std::string prefix = strf("model.layers.%ld.", l), attention = prefix + "self_attn.";
    Layer w = {};
    w.attention_norm = bind_gain(b, prefix + "input_layernorm", c.hidden);
    w.q = bind_matrix(b, attention + "q_proj", {c.heads * c.head_dim, c.hidden});
    w.k = bind_matrix(b, attention + "k_proj", {c.kv_heads * c.head_dim, c.hidden});
    w.v = bind_matrix(b, attention + "v_proj", {c.kv_heads * c.head_dim, c.hidden});
    w.out = bind_matrix(b, attention + "o_proj", {c.hidden, c.heads * c.head_dim});
    if (c.qk_norm) {
        w.q_norm = bind_gain(b, attention + "q_norm", c.head_dim);
        w.k_norm = bind_gain(b, attention + "k_norm", c.head_dim);
    }
    w.keys = declare_paged(state, c.kv_heads, c.head_dim);
    w.values = declare_paged(state, c.kv_heads, c.head_dim);

    w.mlp_norm = bind_gain(b, prefix + "post_attention_layernorm", c.hidden);
    if (!c.experts) {
        w.experts = {bind_mlp(b, prefix + "mlp.", c.hidden, c.mlp_hidden)};
    } else if (c.stacked_experts) {
        w.router = bind_matrix(b, prefix + "block_sparse_moe.router.layer", {c.experts, c.hidden}, kExact);
        w.experts = bind_stacked_experts(b, prefix + "block_sparse_moe.input_linear.weight",
                                         prefix + "block_sparse_moe.output_linear.weight", c.experts,
                                         c.hidden, c.mlp_hidden);
    } else {
        w.router = bind_matrix(b, prefix + "mlp.gate", {c.experts, c.hidden}, kExact);
        w.experts = bind_experts(b, prefix + "mlp.experts.", c.experts, c.hidden, c.mlp_hidden);
    }
    return w;
}

// llama.cpp's converter reorders q and k for all but Qwen, and gives Llama 3's scaling as divisors.
static void adapt_rope_to_gguf(Binder& b, Config& c) {
    constexpr const char* kDivisors = "rope_freqs.weight";
    c.rope_interleaves = !c.qk_norm;
    if (!has_tensor(b, kDivisors)) return;
    const Vector divisors = bind_vector(b, kDivisors, {c.head_dim / 2}, {});
    for (size_t i = 0; i < divisors.size(); i++) c.rope.frequencies[i] /= divisors[i];
}

static void bind(const Fields& config, Binder& b, StateLayout& state, Network* network) {
    Weights w = {};
    const Config& c = w.config = read_config(sizes_of(config));
    if (!config.status->ok()) return;
    if (is_gguf(b)) adapt_rope_to_gguf(b, w.config);
    const HeadTie tie = {"model.embed_tokens", "lm_head", c.tied_head};
    w.embedding = bind_embedding(b, tie, {c.vocab, c.hidden});
    for (int64_t l = 0; l < c.layers; l++) w.layers.push_back(bind_layer(b, state, c, l));
    w.output_norm = bind_gain(b, "model.norm", c.hidden);
    w.head = bind_head(b, tie, w.embedding);
    adopt<Weights, forward>(network, std::move(w));
}

constexpr std::string_view kModelTypes[] = {"llama", "qwen3", "qwen3_moe", "granite", "granitemoe"};

}  // namespace spillway::llama

constinit const spillway::Family spillway::kLlama = {
    .name = "llama",
    .toggle = nullptr,
    .model_types = llama::kModelTypes,
    .bind = llama::bind,
    .resize = llama::resize_config,
};
