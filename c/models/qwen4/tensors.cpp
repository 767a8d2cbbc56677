#include "models/qwen4/qwen4.h"

namespace spillway::qwen4 {

// Every norm's gain except the DeltaNet's is stored as gain - 1. GGUF stores the gain itself.
static Vector bind_shifted_gain(Binder& b, const std::string& name, int64_t size, float scale = 1) {
    const Vector gain = bind_vector(b, name + ".weight", {size}, {0, kGainFill.deviation});
    if (gain.empty()) return gain;
    for (float& value : b.vectors.back()) value = ((is_gguf(b) ? 0.0f : 1.0f) + value) * scale;
    return gain;
}

// With an ordinary residual, only the norm of that name.
static Connection bind_connection(Binder& b, const std::string& prefix, const char* name,
                                  const char* norm_name, const Config& c, bool writes = true) {
    if (c.streams == 0) return {bind_shifted_gain(b, prefix + norm_name, c.hidden)};
    const std::string own = prefix + name + ".";
    const int64_t width = c.streams * c.hidden;
    return {bind_shifted_gain(b, own + "hc_norm", width, 1 / float(c.streams)),
            bind_matrix(b, own + "input_mix_weight_down", {c.gate_rank, width}),
            bind_matrix(b, own + "input_mix_weight_up", {width, c.gate_rank}),
            writes ? bind_matrix(b, own + "block_inject_weight", {c.streams, width}) : Weight{}};
}

static Connection bind_output(Binder& b, const std::string& prefix, const Config& c) {
    return bind_connection(b, prefix, "hyper_connection_mixer", "norm", c, false);
}

static DeltaNet bind_delta_net(Binder& b, StateLayout& state, const std::string& prefix, const Config& c) {
    const DeltaNetConfig& d = c.delta_net;
    const int64_t value_cols = d.value_heads * d.dim, cols = 2 * d.key_heads * d.dim + value_cols;
    return {
        .qkv = bind_matrix(b, prefix + "in_proj_qkv", {cols, c.hidden}),
        .gate = bind_matrix(b, prefix + "in_proj_z", {value_cols, c.hidden}),
        .decay = bind_matrix(b, prefix + "in_proj_a", {d.value_heads, c.hidden}),
        .beta = bind_matrix(b, prefix + "in_proj_b", {d.value_heads, c.hidden}),
        .out = bind_matrix(b, prefix + "out_proj", {c.hidden, value_cols}),
        .taps = bind_vector(b, prefix + "conv1d.weight", {cols, 1, d.taps}, {0, 0.5f}),
        .a_log = bind_vector(b, prefix + "A_log", {d.value_heads}, {0, 0.4f}),
        .decay_bias = bind_vector(b, prefix + "dt_bias", {d.value_heads}, {-3, 1}),
        .norm = bind_gain(b, prefix + "norm", d.dim),
        .history = declare_ring(state, d.taps - 1, cols),
        .state = declare_recurrent(state, d.value_heads, d.dim),
    };
}

static Attention bind_attention(Binder& b, StateLayout& state, const std::string& prefix, const Config& c) {
    Attention w = {
        .q = bind_matrix(b, prefix + "q_proj", {2 * c.heads * c.head_dim, c.hidden}),
        .k = bind_matrix(b, prefix + "k_proj", {c.kv_heads * c.head_dim, c.hidden}),
        .v = bind_matrix(b, prefix + "v_proj", {c.kv_heads * c.head_dim, c.hidden}),
        .out = bind_matrix(b, prefix + "o_proj", {c.hidden, c.heads * c.head_dim}),
        .q_norm = bind_shifted_gain(b, prefix + "q_norm", c.head_dim),
        .k_norm = bind_shifted_gain(b, prefix + "k_norm", c.head_dim),
        .keys = declare_paged(state, c.kv_heads, c.head_dim),
        .values = declare_paged(state, c.kv_heads, c.head_dim),
    };
    const IndexerConfig& i = c.indexer;
    if (i.top_k == 0) return w;
    if (is_gguf(b)) {
        w.index = bind_matrix(b, prefix + "indexer.q_proj", {i.heads * i.dim, c.hidden});
        w.index_key = bind_matrix(b, prefix + "indexer.k_proj", {i.dim, c.hidden});
    } else {
        w.index = bind_matrix(b, prefix + "indexer.index_qk_proj", {(i.heads + 1) * i.dim, c.hidden});
    }
    w.index_q_norm = bind_shifted_gain(b, prefix + "indexer.q_layernorm", i.dim);
    w.index_k_norm = bind_shifted_gain(b, prefix + "indexer.k_layernorm", i.dim);
    w.open_pool = declare_ring(state, i.pool - 1, i.dim);
    w.index_keys = declare_paged(state, 1, i.dim, i.pool);
    return w;
}

static Mixture bind_moe(Binder& b, const std::string& prefix, const Config& c) {
    return {
        .routing = c.routing,
        .router = bind_matrix(b, prefix + "gate", {c.experts, c.hidden}, kExact),
        .experts = bind_experts_of_either_layout(b, prefix + "experts.", c.experts, c.hidden, c.expert_hidden,
                                                 {c.is_fp8 ? &kBf16ScaleInvFp8 : nullptr}, !c.is_fp8),
        .shared = bind_mlp(b, prefix + "shared_expert.", c.hidden, c.shared_hidden),
        .shared_gate = bind_matrix(b, prefix + "shared_expert_gate", {1, c.hidden}, kExact),
    };
}

static std::string layer_prefix(const Config& c, int64_t l) {
    return l == c.layers ? "mtp.layers.0." : strf("model.language_model.layers.%ld.", l);
}

static Ngrams bind_ngrams(Binder& b, StateLayout& state, const std::string& prefix, const Config& c,
                          const NgramTable& table) {
    const int64_t width = c.streams * c.hidden, cols = lookup_cols(table);
    return {
        .table = table,
        .key = bind_matrix(b, prefix + "key_proj", {width, cols}),
        .value = bind_matrix(b, prefix + "value_proj", {c.hidden, cols}),
        .key_norm = bind_shifted_gain(b, prefix + "norm_key", width),
        .stream_norm = bind_shifted_gain(b, prefix + "norm_query", width),
        .conv_norm = bind_shifted_gain(b, prefix + "norm_conv", width),
        .taps = bind_vector(b, prefix + "conv1d.weight", {width, 1, c.ngrams.taps}, {0, 0.3f}),
        .history = declare_ring(state, (c.ngrams.taps - 1) * c.ngrams.dilation, width),
    };
}

static Layer bind_layer(Binder& b, StateLayout& state, const Config& c, int64_t l,
                        const NgramTable* table = nullptr) {
    const std::string prefix = layer_prefix(c, l);
    Layer w = {};
    if (table) w.ngrams = bind_ngrams(b, state, prefix + "ple.", c, *table);
    w.attention_connection = bind_connection(b, prefix, "attn_hyper_connection", "input_layernorm", c);
    if (c.has_attention[l])
        w.attention = bind_attention(b, state, prefix + "self_attn.", c);
    else
        w.delta_net = bind_delta_net(b, state, prefix + "linear_attn.", c);
    w.moe_connection = bind_connection(b, prefix, "mlp_hyper_connection", "post_attention_layernorm", c);
    w.moe = bind_moe(b, prefix + "mlp.", c);
    return w;
}

static void bind_layers(const Fields& f, Binder& b, StateLayout& state, Weights& w) {
    const Config& c = w.config;
    std::vector<std::string> prefixes;
    prefixes.reserve(c.ngrams.layers.size());
    for (const int64_t number : c.ngrams.layers)
        prefixes.push_back(layer_prefix(c, number - 1) + "ple.ple_embedding.");
    const std::vector<NgramTable> tables =
        prefixes.empty() ? std::vector<NgramTable>() : bind_ple_tables(f, b, prefixes, c.is_fp8);
    for (int64_t l = 0; l < c.layers; l++) {
        const auto i = size_t(std::ranges::find(c.ngrams.layers, l + 1) - c.ngrams.layers.begin());
        w.layers.push_back(bind_layer(b, state, c, l, i < tables.size() ? &tables[i] : nullptr));
    }
}

static void bind_mtp(const Fields& f, Binder& b, StateLayout& state, Weights& w) {
    const Config& c = w.config;
    const int64_t width = std::max<int64_t>(c.streams, 1) * c.hidden;
    expect(f, !boolean(f, "mtp_use_dedicated_embeddings", false), "mtp_use_dedicated_embeddings",
           "is true, which is not supported");
    state.revises_last_row = true;
    w.mtp.token_norm = bind_shifted_gain(b, "mtp.pre_fc_norm_embedding", c.hidden);
    w.mtp.hidden_norm = bind_shifted_gain(b, "mtp.pre_fc_norm_hidden", width);
    if (c.streams == 0 || is_gguf(b)) {
        w.mtp.project = bind_matrix(b, "mtp.fc", {c.hidden, 2 * c.hidden});
    } else {
        w.mtp.token_project = bind_matrix(b, "mtp.fc_embedding", {c.hidden, c.hidden});
        w.mtp.hidden_project = bind_matrix(b, "mtp.fc_hidden", {c.hidden, c.hidden});
    }
    w.layers.push_back(bind_layer(b, state, c, c.layers));
    w.mtp_output = bind_output(b, "mtp.", c);
    w.mtp.hidden = declare_hint(state, width);
}

static void bind(const Fields& config, Binder& b, StateLayout& state, Network* network) {
    Weights w = {};
    const Config& c = w.config = read_config(config);
    if (!config.status->ok()) return;
    w.config.delta_net.deals_heads = is_gguf(b);
    const Fields f = sizes_of(config);
    const HeadTie tie = {"model.language_model.embed_tokens", "lm_head", ties_head(config)};
    w.embedding = bind_embedding(b, tie, {c.vocab, c.hidden});
    bind_layers(f, b, state, w);
    w.output = bind_output(b, "model.language_model.", c);
    w.head = bind_head(b, tie, w.embedding);
    if (state.with_draft_head && integer(f, "mtp_num_hidden_layers", 0, kMaxLayers, 0) > 0) {
        bind_mtp(f, b, state, w);
        network->head = draft_head();
    }
    adopt<Weights, forward>(network, std::move(w));
}

constexpr std::string_view kModelTypes[] = {"qwen4_exp", "qwen3_5_moe"};

}  // namespace spillway::qwen4

constinit const spillway::Family spillway::kQwen4 = {
    .name = "qwen4",
    .toggle = "QWEN4",
    .model_types = qwen4::kModelTypes,
    .bind = qwen4::bind,
    .resize = qwen4::resize_config,
    .announce_head = qwen4::announce_head,
};
