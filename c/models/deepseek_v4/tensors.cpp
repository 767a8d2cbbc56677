#include "models/deepseek_v4/deepseek_v4.h"

namespace spillway::deepseek_v4 {

static Listed dense_listing(const Config& c) {
    if (!c.is_fp8) return {};
    return {c.is_v41 ? &kBlockMxfp8 : &kScaledFp8};
}

static void bind_compressors(Binder& b, StateLayout& state, const std::string& prefix, const Config& c,
                             Attention& w) {
    const int64_t ratio = w.kind.ratio, key_cols = c.indexer.dim;
    w.compressor = bind_compressor(b, state, prefix + "compressor.", ratio, c.head_dim, c.hidden);
    w.rows = w.compressor.cache;
    if (c.is_v41) {
        w.row_to_key = bind_matrix(b, prefix + "indexer.wk", {key_cols, c.head_dim});
        w.key_norm = bind_gain(b, prefix + "indexer.k_norm", key_cols);
        w.keys = declare_paged(state, 1, key_cols, ratio);
    } else if (w.kind.selects) {
        w.index_compressor =
            bind_compressor(b, state, prefix + "indexer.compressor.", ratio, key_cols, c.hidden);
        w.keys = w.index_compressor.cache;
    }
}

static Attention bind_attention(Binder& b, StateLayout& state, const std::string& prefix, const Config& c,
                                LayerKind kind, int64_t look_back) {
    const Listed listed = dense_listing(c);
    const int64_t head_cols = c.heads * c.head_dim, out_cols = c.out_groups * c.out_rank;
    Attention w = {
        .kind = kind,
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
    if (kind.compresses) bind_compressors(b, state, prefix, c, w);
    if (kind.selects)
        w.indexer = bind_indexer_query(b, prefix + "indexer.", c.indexer, c.q_rank, c.hidden, listed);
    return w;
}

static Mixture bind_moe(Binder& b, const std::string& prefix, const Config& c, bool hashes) {
    constexpr MlpNames kNames = {.gate = "w1", .up = "w3", .down = "w2"};
    Mixture w = {c.routing, c.activation, c.activation};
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
        .attention =
            bind_attention(b, state, prefix + "attn.", c, drafts ? LayerKind{} : c.kinds[l], look_back),
        .moe = bind_moe(b, prefix + "ffn.", c, !drafts && l < c.hash_layers),
    };
}

// Returns the last layer that compresses.
static int64_t share_rows(std::vector<Layer>& layers) {
    int64_t source = 0;
    for (int64_t l = 0; l < std::ssize(layers); l++) {
        Attention& own = layers[l].attention;
        if (own.kind.compresses) source = l;
        if (own.kind.ratio == 0) continue;
        own.rows = layers[source].attention.rows;
        own.keys = layers[source].attention.keys;
    }
    return source;
}

static void bind_engrams(const Fields& f, Binder& b, Weights& w) {
    const Config& c = w.config;
    const std::vector<int64_t> ids = integers(f, "engram_layer_ids", 0, c.layers - 1);
    std::vector<NgramTable> tables = bind_engram_tables(f, b);
    for (size_t i = 0; i < tables.size() && f.status->ok(); i++) {
        const std::string prefix = strf("layers.%ld.engram.", ids[i]);
        const int64_t m = c.hyper.streams, cols = lookup_cols(tables[i]);
        w.layers[ids[i]].engram = {
            std::move(tables[i]),
            bind_matrix(b, prefix + "wkv", {(m + 1) * c.hidden, cols}, dense_listing(c)),
            bind_vector(b, prefix + "q_weight", {m, c.hidden}, kGainFill),
            bind_vector(b, prefix + "k_weight", {m, c.hidden}, kGainFill)};
    }
}

static Output bind_output(Binder& b, const std::string& prefix, const Config& c) {
    return {
        c.is_v41 ? HyperConnection{} : bind_hyper_connection(b, prefix + "hc_head", c.hyper, c.hidden, false),
        bind_gain(b, prefix + "norm", c.hidden)};
}

static void bind_mtp(Binder& b, StateLayout& state, Weights& w) {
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
}

static void bind_dspark(const Fields& f, Binder& b, StateLayout& state, Weights& w) {
    Config c = w.config;
    int64_t stored_layers = 0;
    while (stored_shape(b, strf("mtp.%ld.attn_norm.weight", stored_layers))) stored_layers++;
    const DsparkConfig d = read_dspark(f, c, stored_layers);
    if (!f.status->ok()) return;
    c.experts = d.experts;
    c.routing.top_k = d.top_k;
    for (int64_t l = 0; l < d.layers; l++)
        w.draft_layers.push_back(bind_layer(b, state, c, c.layers + l, c.window));
    const std::string last = strf("mtp.%ld.", d.layers - 1), markov = last + "markov_head.";
    w.draft_output = bind_output(b, last, c);
    w.dspark = {
        .config = d,
        .project =
            bind_matrix(b, "mtp.0.main_proj", {c.hidden, std::ssize(d.targets) * c.hidden}, dense_listing(c)),
        .norm = bind_gain(b, "mtp.0.main_norm", c.hidden),
        .markov_in =
            bind_matrix(b, markov + (c.is_v41 ? "embed" : "markov_w1"), {c.vocab, d.markov_rank}, kEmbedding),
        .markov_out =
            bind_matrix(b, markov + (c.is_v41 ? "head" : "markov_w2"), {c.vocab, d.markov_rank}, kHead),
        .confidence = bind_matrix(b, last + "confidence_head.proj", {1, c.hidden + d.markov_rank}, kExact),
    };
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
    const Fields f = sizes_of(config);
    const HeadTie tie = {"embed", "head", ties_head(config)};
    w.embedding = bind_embedding(b, tie, {c.vocab, c.hidden});
    for (int64_t l = 0; l < c.layers; l++) w.layers.push_back(bind_layer(b, state, c, l, c.window - 1));
    if (c.is_v41) {
        network->upper = {share_rows(w.layers), c.window - 1};
        bind_engrams(f, b, w);
    }
    w.output = bind_output(b, "", c);
    w.head = bind_head(b, tie, w.embedding);
    if (state.with_draft_head && has(f, "dspark_block_size"))
        bind_dspark(f, b, state, w);
    else if (state.with_draft_head && !c.is_v41 &&
             integer(f, "num_nextn_predict_layers", 0, kMaxLayers, 0) > 0)
        bind_mtp(b, state, w);
    if (!w.draft_layers.empty()) network->head = draft_head(w);
    adopt<Weights, forward>(network, std::move(w));
}

constexpr std::string_view kModelTypes[] = {"deepseek_v4", "deepseek_v41"};

}  // namespace spillway::deepseek_v4

constinit const spillway::Family spillway::kDeepseekV4 = {
    .name = "deepseek_v4",
    .toggle = "DSV4",
    .model_types = deepseek_v4::kModelTypes,
    .bind = deepseek_v4::bind,
    .resize = deepseek_v4::resize_config,
    .announce_head = deepseek_v4::announce_head,
};
