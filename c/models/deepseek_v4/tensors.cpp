#include "blocks/moe.h"
#include "models/deepseek_v4/deepseek_v4.h"

namespace spillway::deepseek_v4 {

static Listed dense_listing(const Config& c) { return {c.is_fp8 ? &kScaledFp8 : nullptr}; }

static Attention bind_attention(Binder& b, StateLayout& state, const std::string& prefix, const Config& c,
                                int64_t ratio, int64_t look_back) {
    const Listed listed = dense_listing(c);
    const int64_t head_cols = c.heads * c.head_dim, out_cols = c.out_groups * c.out_rank;
    Attention w = {
        .q_a = bind_matrix(b, prefix + "wq_a", {c.q_rank, c.hidden}, listed),
        .q_b = bind_matrix(b, prefix + "wq_b", {head_cols, c.q_rank}, listed),
        .kv = bind_matrix(b, prefix + "wkv", {c.head_dim, c.hidden}, listed),
        .out_a = bind_matrix(b, prefix + "wo_a", {out_cols, head_cols / c.out_groups}, listed),
        .out_b = bind_matrix(b, prefix + "wo_b", {c.hidden, out_cols}, listed),
        .q_norm = bind_gain(b, prefix + "q_norm", c.q_rank),
        .kv_norm = bind_gain(b, prefix + "kv_norm", c.head_dim),
        .sinks = bind_vector(b, prefix + "attn_sink", {c.heads}, {0, 1}, true),
        .window = declare_ring(state, look_back, c.head_dim),
    };
    if (ratio > 0)
        w.compressor = bind_compressor(b, state, prefix + "compressor.", ratio, c.head_dim, c.hidden);
    if (ratio == kIndexedRatio) {
        const IndexerConfig& i = c.indexer;
        w.index_compressor =
            bind_compressor(b, state, prefix + "indexer.compressor.", ratio, i.dim, c.hidden);
        w.indexer = {bind_matrix(b, prefix + "indexer.wq_b", {i.heads * i.dim, c.q_rank}, listed),
                     bind_matrix(b, prefix + "indexer.weights_proj", {i.heads, c.hidden}, kExact)};
    }
    return w;
}

static Moe bind_moe(Binder& b, const std::string& prefix, const Config& c, bool hashes) {
    constexpr MlpNames kNames = {.gate = "w1", .up = "w3", .down = "w2"};
    Moe w = {};
    w.router = bind_matrix(b, prefix + "gate", {c.experts, c.hidden}, kExact);
    if (hashes)
        w.experts_of_token = bind_ids(b, prefix + "gate.tid2eid", {c.vocab, c.routing.top_k}, c.experts);
    else
        w.bias = bind_vector(b, prefix + "gate.bias", {c.experts}, {0, 0.02f}, true);
    w.experts = bind_experts(b, prefix + "experts.", c.experts, c.hidden, c.expert_hidden, kNames,
                             c.fp4_experts ? Listed{&kScaledMxfp4} : dense_listing(c));
    if (c.shared_experts)
        w.shared = bind_mlp(b, prefix + "shared_experts.", c.hidden, c.shared_experts * c.expert_hidden,
                            kNames, dense_listing(c));
    return w;
}

// Draft layers are numbered after the model's own.
static Layer bind_layer(Binder& b, StateLayout& state, const Config& c, int64_t l, int64_t look_back) {
    const bool drafts = l >= c.layers;
    const std::string prefix = drafts ? strf("mtp.%ld.", l - c.layers) : strf("layers.%ld.", l);
    return {
        .attention_connection = bind_hyper_connection(b, prefix + "hc_attn", c.hyper, c.hidden),
        .moe_connection = bind_hyper_connection(b, prefix + "hc_ffn", c.hyper, c.hidden),
        .attention_norm = bind_gain(b, prefix + "attn_norm", c.hidden),
        .moe_norm = bind_gain(b, prefix + "ffn_norm", c.hidden),
        .attention = bind_attention(b, state, prefix + "attn.", c, drafts ? 0 : c.ratios[l], look_back),
        .moe = bind_moe(b, prefix + "ffn.", c, !drafts && l < c.hash_layers),
    };
}

static Output bind_output(Binder& b, const std::string& prefix, const Config& c) {
    return {bind_hyper_connection(b, prefix + "hc_head", c.hyper, c.hidden, false),
            bind_gain(b, prefix + "norm", c.hidden)};
}

static DraftHead bind_mtp(Binder& b, StateLayout& state, Weights& w) {
    const Config& c = w.config;
    w.draft_layers.push_back(bind_layer(b, state, c, c.layers, c.window - 1));
    w.draft_output = bind_output(b, "mtp.0.", c);
    w.mtp = {
        .token_norm = bind_gain(b, "mtp.0.enorm", c.hidden),
        .hidden_norm = bind_gain(b, "mtp.0.hnorm", c.hidden),
        .token_project = bind_matrix(b, "mtp.0.e_proj", {c.hidden, c.hidden}, dense_listing(c)),
        .hidden_project = bind_matrix(b, "mtp.0.h_proj", {c.hidden, c.hidden}, dense_listing(c)),
        .hidden = declare_hint(state, c.hyper.streams * c.hidden),
    };
    return mtp_head();
}

static DraftHead bind_dspark(const Fields& config, Binder& b, StateLayout& state, Weights& w) {
    const Config& c = w.config;
    int64_t stored_layers = 0;
    while (stored_shape(b, strf("mtp.%ld.attn_norm.weight", stored_layers))) stored_layers++;
    const DsparkConfig d = read_dspark(config, c, stored_layers);
    if (!config.status->ok()) return {};
    for (int64_t l = 0; l < d.layers; l++)
        w.draft_layers.push_back(bind_layer(b, state, c, c.layers + l, c.window));
    const std::string last = strf("mtp.%ld.", d.layers - 1);
    w.draft_output = bind_output(b, last, c);
    w.dspark = {
        .config = d,
        .project =
            bind_matrix(b, "mtp.0.main_proj", {c.hidden, std::ssize(d.targets) * c.hidden}, dense_listing(c)),
        .norm = bind_gain(b, "mtp.0.main_norm", c.hidden),
        .markov_in = bind_matrix(b, last + "markov_head.markov_w1", {c.vocab, d.markov_rank}, kEmbedding),
        .markov_out = bind_matrix(b, last + "markov_head.markov_w2", {c.vocab, d.markov_rank}, kHead),
        .confidence = bind_matrix(b, last + "confidence_head.proj", {1, c.hidden + d.markov_rank}, kExact),
    };
    return dspark_head(d);
}

// The name under which transformers saves a tensor again.
static std::string resaved_name(const std::string& name) {
    if (name.starts_with("embed.")) return "model.embed_tokens" + name.substr(name.find('.'));
    if (name.starts_with("hc_head_")) return "model.hc_head.hc" + name.substr(name.rfind('_'));
    if (name.ends_with(".kv_norm.weight"))
        return "model." + name.substr(0, name.rfind("kv_")) + "norm.weight";
    return "model." + name;
}

static void bind(const Fields& config, Binder& b, StateLayout& state, Network* network) {
    Weights w = {};
    const Config& c = w.config = read_config(config);
    if (!config.status->ok()) return;
    b.other_name = resaved_name;
    const HeadTie tie = {"embed", "head", boolean(config, "tie_word_embeddings", false)};
    w.embedding = bind_embedding(b, tie, {c.vocab, c.hidden});
    for (int64_t l = 0; l < c.layers; l++) w.layers.push_back(bind_layer(b, state, c, l, c.window - 1));
    w.output = bind_output(b, "", c);
    w.head = bind_head(b, tie, w.embedding);
    if (state.with_draft_head && has(config, "dspark_block_size"))
        network->head = bind_dspark(config, b, state, w);
    else if (state.with_draft_head && integer(config, "num_nextn_predict_layers", 0, kMaxLayers, 0) > 0)
        network->head = bind_mtp(b, state, w);
    adopt<Weights, forward>(network, std::move(w));
}

constexpr std::string_view kModelTypes[] = {"deepseek_v4"};

}  // namespace spillway::deepseek_v4

constinit const spillway::Family spillway::kDeepseekV4 = {
    .name = "deepseek_v4",
    .toggle = "DSV4",
    .model_types = deepseek_v4::kModelTypes,
    .config_section = nullptr,
    .bind = deepseek_v4::bind,
    .resize = deepseek_v4::resize_config,
    .announce_head = deepseek_v4::announce_head,
};
