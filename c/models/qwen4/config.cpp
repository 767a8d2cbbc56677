#include <nlohmann/json.hpp>

#include "models/qwen4/qwen4.h"

namespace spillway::qwen4 {

static DeltaNetConfig read_delta_net(const Fields& f, bool is_qwen4) {
    DeltaNetConfig c = {.key_heads = integer(f, "linear_num_key_heads", 1, 1024),
                        .value_heads = integer(f, "linear_num_value_heads", 1, 1024),
                        .dim = integer(f, "linear_key_head_dim", 1, kMaxRecurrentDim),
                        .taps = integer(f, "linear_conv_kernel_dim", 1, kMaxConvTaps),
                        .gate_is_silu = !is_qwen4};
    expect(f, c.value_heads % c.key_heads == 0, "linear_num_key_heads", "must divide linear_num_value_heads");
    expect(f, integer(f, "linear_value_head_dim", 1, kMaxWidth) == c.dim, "linear_value_head_dim",
           "must equal linear_key_head_dim");
    if (is_qwen4) expect(f, text(f, "output_gate_type") == "sigmoid", "output_gate_type", "must be sigmoid");
    return c;
}

// Returns how many of a head's columns turn. For text, the three axes of mrope_section hold one position.
static int64_t read_rope(const Fields& f, Config& c) {
    constexpr const char* kShare = "partial_rotary_factor";
    const Fields rope = rope_section(f), share = has(rope, kShare) ? rope : f;
    const auto cols = int64_t(number(share, kShare, 0, 1, 0.25) * double(c.head_dim));
    expect(share, cols > 0 && cols % 2 == 0, kShare, "must turn an even number of columns");
    for (const char* key : {"rope_type", "type"})
        expect(rope, text(rope, key, "default") == "default", key, "must be default for this family");
    c.rope = make_rope(cols, rope_theta(f), rope, f);
    return cols;
}

static void read_attention(const Fields& f, bool is_qwen4, Config& c) {
    c.heads = integer(f, "num_attention_heads", 1, 512);
    c.kv_heads = integer(f, "num_key_value_heads", 1, c.heads);
    expect(f, c.heads % c.kv_heads == 0, "num_key_value_heads", "must divide num_attention_heads");
    c.head_dim = integer(f, "head_dim", 2, kMaxKeyWidth);
    expect(f, !boolean(f, "attention_bias", false), "attention_bias", "is true, which is not supported");
    const int64_t rope_cols = read_rope(f, c);
    if (!is_qwen4) return;
    integer(f, "indexer_kv_heads", 1, 1, 1);
    c.indexer = {integer(f, "indexer_n_heads", 1, kMaxIndexerHeads),
                 integer(f, "indexer_head_dim", std::max<int64_t>(rope_cols, 1), kMaxIndexerWidth),
                 integer(f, "indexer_budget", 1, kMaxChosenKeys)};
    read_index_pool(f, "indexer_compress_ratio", c.indexer);
}

static std::vector<bool> read_layer_kinds(const Fields& f, int64_t layers) {
    std::vector<bool> has_attention =
        layer_kinds(f, "layer_types", layers,
                    {"full_attention", "indexed_attention", "qwen_sparse_attention"}, {"linear_attention"});
    if (has_attention.empty()) {
        const int64_t period = integer(f, "full_attention_interval", 1, kMaxLayers, 4);
        for (int64_t l = 1; l <= layers; l++) has_attention.push_back(l % period == 0);
    }
    has_attention.push_back(true);
    return has_attention;
}

static void read_experts(const Fields& f, bool is_qwen4, Config& c) {
    c.experts = integer(f, "num_experts", 1, kMaxExperts);
    c.expert_hidden = integer(f, "moe_intermediate_size", 1, kMaxWidth);
    c.shared_hidden = integer(f, "shared_expert_intermediate_size", 1, kMaxWidth);
    c.routing = {.scoring = Scoring::softmax,
                 .top_k = integer(f, "num_experts_per_tok", 1, c.experts),
                 .normalize = !is_qwen4 || boolean(f, "norm_topk_prob", true),
                 .scale = 1};
    expect(f, text(f, "hidden_act", "silu") == "silu", "hidden_act", "must be silu");
    expect(f, integers(f, "mlp_only_layers", 0, kMaxLayers).empty(), "mlp_only_layers", "must be empty");
}

static NgramConfig read_ngrams(const Fields& f, int64_t layers) {
    NgramConfig c = {integers(f, "ple_layer_ids", 1, layers)};
    if (c.layers.empty()) return c;
    // A table's primes depend on how many come before it.
    std::ranges::sort(c.layers);
    c.layers.erase(std::unique(c.layers.begin(), c.layers.end()), c.layers.end());
    c.taps = integer(f, "ple_conv_kernel_size", 1, kMaxConvTaps);
    c.dilation = integer(f, "ngram_size", 2, kPageRows);
    return c;
}

Config read_config(const Fields& config) {
    const bool is_qwen4 = text(config, "model_type") == "qwen4_exp";
    const Fields f = sizes_of(config);
    Config c = {};
    c.vocab = integer(f, "vocab_size", 1, kMaxVocab);
    c.hidden = integer(f, "hidden_size", 1, kMaxWidth / kMaxStreams);
    c.layers = integer(f, "num_hidden_layers", 1, kMaxLayers);
    c.max_context = integer(f, "max_position_embeddings", 1, kMaxContext);
    c.eps = float(number(f, "rms_norm_eps", 1e-30, 1, 1e-6));
    c.has_attention = read_layer_kinds(f, c.layers);
    c.delta_net = read_delta_net(f, is_qwen4);
    read_attention(f, is_qwen4, c);
    read_experts(f, is_qwen4, c);
    c.is_fp8 = is_block_fp8(config);
    if (!is_qwen4) return c;
    c.streams = integer(f, "hc_count", 1, kMaxStreams);
    c.gate_rank = integer(f, "hc_lowrank", 1, kMaxWidth);
    c.ngrams = read_ngrams(f, c.layers);
    return c;
}

Status resize_config(Json& config, int64_t layers, int64_t experts) {
    keep_layers(config, layers, {"layer_types"});
    if (layers) keep_numbers(config, layers + 1, {"ple_layer_ids"});
    config["mtp_num_hidden_layers"] = 0;
    if (experts) set_experts(config, "num_experts", "num_experts_per_tok", experts);
    return {};
}

void announce_head(Json& config, const Json&) { config["mtp_num_hidden_layers"] = 1; }

}  // namespace spillway::qwen4
