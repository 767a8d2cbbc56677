// The config as DeepSeek publishes it, and as transformers saves it again.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "models/deepseek_v4/deepseek_v4.h"

namespace spillway::deepseek_v4 {

// Those of the draft blocks follow, if the config lists them.
static std::vector<int64_t> read_ratios(const Fields& f, int64_t layers) {
    std::vector<int64_t> ratios = integers(f, "compress_ratios", 0, kPageRows);
    const std::vector<std::string> kinds = texts(f, "layer_types");
    ratios.resize(std::max(ratios.size(), kinds.size()));
    for (size_t l = 0; l < kinds.size(); l++) {
        ratios[l] = kinds[l] == "compressed_sparse_attention"    ? kOverlappingRatio
                    : kinds[l] == "heavily_compressed_attention" ? 128
                                                                 : 0;
        expect(f, ratios[l] > 0 || kinds[l] == "sliding_attention", "layer_types",
               strf("holds %.40s, which is not supported", kinds[l].c_str()));
    }
    for (const auto& [key, short_key, rate] :
         {std::tuple("compressed_sparse_attention", "compress_rate_csa", kOverlappingRatio),
          {"heavily_compressed_attention", "compress_rate_hca", 128}}) {
        integer(section(f, "compress_rates"), key, rate, rate, rate);
        integer(f, short_key, rate, rate, rate);
    }
    expect(f, std::ssize(ratios) >= layers, kinds.empty() ? "compress_ratios" : "layer_types",
           "must have an entry for each layer");
    return ratios;
}

static void read_candidates(const Fields& f, Config& c) {
    constexpr const char* kKey = "candidate_source_layer_id";
    const int64_t layer = integer(f, kKey, -kMaxLayers, c.layers - 1, -1);
    if (layer < 0) return;
    expect(f, c.kinds[layer].selects, kKey, "must be one of index_source_layer_ids");
    expect(f, std::ranges::none_of(c.kinds.begin() + layer + 1, c.kinds.end(), &LayerKind::compresses), kKey,
           "must not lie below any of kv_source_layer_ids");
    c.candidates = {layer, integer(f, "candidate_topk_blocks", 2, kMaxChosenKeys),
                    integer(f, "candidate_block_size", 1, 1024)};
    expect(f, (c.candidates.blocks - 1) * c.candidates.block_rows >= c.indexer.top_k, "candidate_topk_blocks",
           "less one block must hold index_topk rows");
}

static void read_sources(const Fields& f, Config& c) {
    const std::vector<bool> compresses = listed_layers(f, "kv_source_layer_ids", c.layers, 0),
                            selects = listed_layers(f, "index_source_layer_ids", c.layers, 0);
    for (int64_t l = 0, source_ratio = 0; l < c.layers; l++) {
        LayerKind& kind = c.kinds[l] = {c.kinds[l].ratio, compresses[l], selects[l]};
        if (kind.compresses) source_ratio = kind.ratio;
        expect(f, kind.selects || !kind.compresses, "kv_source_layer_ids",
               strf("holds %ld, but index_source_layer_ids does not", l));
        expect(f, kind.ratio > 0 || !kind.selects, "index_source_layer_ids",
               strf("holds %ld, whose compress ratio is 0", l));
        expect(f, kind.ratio == 0 || kind.ratio == source_ratio, "compress_ratios",
               strf("must give layer %ld the ratio of the nearest of kv_source_layer_ids at or below it", l));
    }
    read_candidates(f, c);
}

static void read_layer_kinds(const Fields& f, Config& c) {
    std::vector<int64_t> ratios = read_ratios(f, c.layers);
    for (const int64_t ratio : ratios)
        expect(f, c.is_v41 ? ratio <= 2 : ratio == 0 || ratio == kOverlappingRatio || ratio == 128,
               "compress_ratios", c.is_v41 ? "may hold only 0, 1 and 2" : "may hold only 0, 4 and 128");
    c.listed_draft_layers = std::ssize(ratios) - c.layers;
    ratios.resize(c.layers);
    for (const int64_t ratio : ratios) c.kinds.push_back({ratio, ratio > 0, ratio == kOverlappingRatio});
    if (c.is_v41) read_sources(f, c);
}

static void read_ropes(const Fields& f, Config& c) {
    const double share = number(f, "partial_rotary_factor", 1e-3, 1, 0);
    c.rope_cols =
        share > 0 ? int64_t(share * double(c.head_dim)) : integer(f, "qk_rope_head_dim", 2, c.head_dim);
    expect(f, c.rope_cols > 0 && c.rope_cols % 2 == 0,
           share > 0 ? "partial_rotary_factor" : "qk_rope_head_dim", "must turn an even number of columns");

    const Fields scaling = rope_section(f), main = section(scaling, "main");
    const bool is_nested = has(scaling, "main") && has(scaling, "compress");
    const Fields compress = is_nested ? section(scaling, "compress") : scaling;
    const auto theta = [&](const Fields& nested, const char* key, double fallback) {
        return number(is_nested && has(nested, "rope_theta") ? nested : f,
                      is_nested && has(nested, "rope_theta") ? "rope_theta" : key, 1.001, 1e12, fallback);
    };
    c.window_rope = make_rope(c.rope_cols, theta(main, "rope_theta", 1e4), main, f);
    c.compressed_rope = make_rope(c.rope_cols, theta(compress, "compress_rope_theta", 1.6e5), compress, f);
    // The published form implies a factor of 1.
    expect(compress, c.compressed_rope.magnitude == 1 || !(is_nested || has(compress, "attention_factor")),
           "attention_factor", "must be 1");
    expect(main, c.window_rope.magnitude == 1, "attention_factor", "must be 1");
    for (const Fields& nested : {main, compress})
        expect(nested,
               !has(nested, "partial_rotary_factor") ||
                   int64_t(number(nested, "partial_rotary_factor", 0, 1) * double(c.head_dim)) == c.rope_cols,
               "partial_rotary_factor", "must agree with qk_rope_head_dim");
}

static int64_t read_hash_layers(const Fields& f) {
    const std::vector<std::string> kinds = texts(f, "mlp_layer_types");
    if (kinds.empty()) return integer(f, "num_hash_layers", 0, kMaxLayers, 3);
    const int64_t count = std::ranges::count(kinds, "hash_moe");
    expect(f, std::count(kinds.begin() + count, kinds.end(), "moe") == std::ssize(kinds) - count,
           "mlp_layer_types", "must list hash_moe for the first layers and moe for the rest");
    return count;
}

static void read_attention(const Fields& f, Config& c) {
    c.heads = integer(f, "num_attention_heads", 1, 512);
    c.head_dim = integer(f, "head_dim", 2, kMaxKeyWidth);
    read_ropes(f, c);
    c.q_rank = integer(f, "q_lora_rank", 1, kMaxWidth);
    c.out_groups = integer(f, "o_groups", 1, c.heads);
    expect(f, c.heads % c.out_groups == 0, "o_groups", "must divide num_attention_heads");
    c.out_rank = integer(f, "o_lora_rank", 1, kMaxWidth / c.out_groups);
    c.window = integer(f, "sliding_window", 1, 1 << 16);
    c.indexer = indexer_config(f, c.rope_cols);
    read_layer_kinds(f, c);
}

Config read_config(const Fields& config) {
    const Fields f = sizes_of(config);
    Config c = {.is_v41 = text(config, "model_type") == "deepseek_v41"};
    c.vocab = integer(f, "vocab_size", 1, kMaxVocab);
    c.hidden = integer(f, "hidden_size", 1, kMaxWidth / kMaxStreams);
    c.layers = integer(f, "num_hidden_layers", 1, kMaxLayers);
    c.max_context = integer(f, "max_position_embeddings", 1, kMaxContext);
    c.eps = float(number(f, "rms_norm_eps", 1e-30, 1, 1e-6));
    c.hyper = hyper_config(f, c.eps);
    read_attention(f, c);

    expect(f, !boolean(f, "mlp_bias", false), "mlp_bias", "is true, which is not supported");
    c.hash_layers = c.is_v41 ? 0 : read_hash_layers(f);
    c.experts = integer(f, "n_routed_experts", 1, kMaxExperts);
    c.expert_hidden = integer(f, "moe_intermediate_size", 1, kMaxWidth);
    c.shared_experts = integer(f, "n_shared_experts", 0, kMaxWidth / c.expert_hidden, 1);
    c.routing = deepseek_routing(f, Scoring::sqrt_softplus, c.experts);
    c.activation = {.limit = float(number(f, "swiglu_limit", 0, 1e9))};
    c.is_fp8 = is_block_fp8(config, c.is_v41 ? kGroupCols : kBlockSide);
    c.fp4_experts = text(c.is_v41 ? section(config, "quantization_config") : f, "expert_dtype", "") == "fp4";
    return c;
}

// V4's num_nextn_predict_layers does not count its layers, and transformers drops them from the list of
// ratios.
DsparkConfig read_dspark(const Fields& f, const Config& c, int64_t stored_layers) {
    DsparkConfig d = {c.listed_draft_layers, integer(f, "dspark_block_size", 1, kShortSpanRows - 1),
                      integer(f, "dspark_markov_rank", 1, kMaxWidth / 2),
                      int32_t(integer(f, "dspark_noise_token_id", 0, c.vocab - 1)),
                      integers(f, "dspark_target_layer_ids", 0, c.layers - 1)};
    d.experts = integer(f, "dspark_n_routed_experts", 1, kMaxExperts, c.experts);
    d.top_k = integer(f, "dspark_num_experts_per_tok", 1, d.experts, std::min(c.routing.top_k, d.experts));
    if (!has(f, "compress_ratios")) d.layers = stored_layers > 0 ? stored_layers : std::ssize(d.targets);
    expect(f, d.layers > 0 && d.layers <= kMaxLayers, "compress_ratios",
           "must have an entry for each draft block");
    expect(f, !d.targets.empty() && std::ssize(d.targets) <= kMaxStreams, "dspark_target_layer_ids",
           strf("must name 1 to %ld layers", kMaxStreams));
    return d;
}

constexpr const char* kDsparkKeys[] = {"dspark_block_size", "dspark_noise_token_id",
                                       "dspark_target_layer_ids", "dspark_markov_rank"};

Status resize_config(Json& config, int64_t layers, int64_t experts) {
    keep_layers(config, layers, {"compress_ratios", "layer_types", "mlp_layer_types"});
    config["num_nextn_predict_layers"] = 0;
    for (const char* key : kDsparkKeys) config.erase(key);
    if (layers) {
        keep_numbers(config, layers, {"kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"});
        if (config.value("candidate_source_layer_id", Json(-1)) >= layers)
            config["candidate_source_layer_id"] = -1;
    }
    if (!experts) return {};
    set_experts(config, "n_routed_experts", "num_experts_per_tok", experts);
    if (config.value("dspark_n_routed_experts", Json(0)) > experts)
        set_experts(config, "dspark_n_routed_experts", "dspark_num_experts_per_tok", experts);
    return {};
}

void announce_head(Json& config, const Json& before) {
    const auto layers = config["num_hidden_layers"].get<int64_t>(),
               old_layers = before["num_hidden_layers"].get<int64_t>();
    config["num_nextn_predict_layers"] = 1;
    if (before.contains("compress_ratios")) config["compress_ratios"].push_back(0);
    if (!before.contains("dspark_block_size")) return;
    for (int64_t l = old_layers + 1; l < std::ssize(before.value("compress_ratios", Json())); l++)
        config["compress_ratios"].push_back(0);
    for (const char* key : kDsparkKeys) config[key] = before[key];
    config["num_nextn_predict_layers"] = before.value("num_nextn_predict_layers", Json(1));
    for (Json& target : config["dspark_target_layer_ids"])  // as far from the end as they were
        target = std::max<int64_t>(0, target.get<int64_t>() - old_layers + layers);
}

}  // namespace spillway::deepseek_v4
