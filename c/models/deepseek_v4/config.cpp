#include <nlohmann/json.hpp>

#include "blocks/moe.h"
#include "models/deepseek_v4/deepseek_v4.h"

namespace spillway::deepseek_v4 {

static void read_attention(const Fields& f, Config& c) {
    c.heads = integer(f, "num_attention_heads", 1, 512);
    c.head_dim = integer(f, "head_dim", 2, kMaxKeyWidth);
    c.rope_cols = integer(f, "qk_rope_head_dim", 2, c.head_dim);
    expect(f, c.rope_cols % 2 == 0, "qk_rope_head_dim", "must be even");
    c.q_rank = integer(f, "q_lora_rank", 1, kMaxWidth);
    c.out_groups = integer(f, "o_groups", 1, c.heads);
    expect(f, c.heads % c.out_groups == 0, "o_groups", "must divide num_attention_heads");
    c.out_rank = integer(f, "o_lora_rank", 1, kMaxWidth / c.out_groups);
    c.window = integer(f, "sliding_window", 1, 1 << 16);
    c.indexer = indexer_config(f, c.rope_cols);

    c.ratios = integers(f, "compress_ratios", 0, kPageRows);  // those of the draft blocks follow
    expect(f, std::ssize(c.ratios) >= c.layers, "compress_ratios", "must have an entry for each layer");
    for (const int64_t ratio : c.ratios)
        expect(f, ratio == 0 || ratio == kIndexedRatio || ratio == 128, "compress_ratios",
               "may hold only 0, 4 and 128");

    c.window_rope = make_rope(c.rope_cols, rope_theta(f), {nullptr, f.source, f.status}, "yarn");
    c.compressed_rope = make_rope(c.rope_cols, number(f, "compress_rope_theta", 1.001, 1e12),
                                  section(f, "rope_scaling"), "yarn");
    expect(f, !has(f, "rope_parameters"), "rope_parameters",
           "is not how DeepSeek publishes this config; use the original file");
}

Config read_config(const Fields& f) {
    Config c = {};
    c.vocab = integer(f, "vocab_size", 1, kMaxVocab);
    c.hidden = integer(f, "hidden_size", 1, kMaxWidth / kMaxStreams);
    c.layers = integer(f, "num_hidden_layers", 1, kMaxLayers);
    c.max_context = integer(f, "max_position_embeddings", 1, kMaxContext);
    c.eps = float(number(f, "rms_norm_eps", 1e-30, 1, 1e-6));
    c.hyper = hyper_config(f, c.eps);
    read_attention(f, c);

    c.hash_layers = integer(f, "num_hash_layers", 0, kMaxLayers);
    c.experts = integer(f, "n_routed_experts", 1, kMaxExperts);
    c.expert_hidden = integer(f, "moe_intermediate_size", 1, kMaxWidth);
    c.shared_experts = integer(f, "n_shared_experts", 0, kMaxWidth / c.expert_hidden, 1);
    c.routing = deepseek_routing(f, Scoring::sqrt_softplus, c.experts);
    c.activation = {.limit = float(number(f, "swiglu_limit", 0, 1e9))};
    c.is_fp8 = is_block_fp8(f);
    c.fp4_experts = text(f, "expert_dtype", "") == "fp4";
    return c;
}

// The config's num_nextn_predict_layers does not count its layers.
DsparkConfig read_dspark(const Fields& f, const Config& c) {
    DsparkConfig d = {std::ssize(c.ratios) - c.layers, integer(f, "dspark_block_size", 1, kShortSpanRows - 1),
                      integer(f, "dspark_markov_rank", 1, kMaxWidth / 2),
                      int32_t(integer(f, "dspark_noise_token_id", 0, c.vocab - 1)),
                      integers(f, "dspark_target_layer_ids", 0, c.layers - 1)};
    expect(f, d.layers > 0 && d.layers <= kMaxLayers, "compress_ratios",
           "must have an entry for each draft block");
    expect(f, !d.targets.empty() && std::ssize(d.targets) <= kMaxStreams, "dspark_target_layer_ids",
           strf("must name 1 to %ld layers", kMaxStreams));
    return d;
}

constexpr const char* kDsparkKeys[] = {"dspark_block_size", "dspark_noise_token_id",
                                       "dspark_target_layer_ids", "dspark_markov_rank"};

Status resize_config(Json& config, int64_t layers, int64_t experts) {
    keep_layers(config, layers, {"compress_ratios"});
    config["num_nextn_predict_layers"] = 0;
    for (const char* key : kDsparkKeys) config.erase(key);
    if (experts) set_experts(config, "n_routed_experts", "num_experts_per_tok", experts);
    return {};
}

void announce_head(Json& config, const Json& before) {
    const auto layers = config["num_hidden_layers"].get<int64_t>(),
               old_layers = before["num_hidden_layers"].get<int64_t>();
    config["num_nextn_predict_layers"] = 1;
    config["compress_ratios"].push_back(0);
    if (!before.contains("dspark_block_size")) return;
    for (int64_t l = old_layers + 1; l < std::ssize(before["compress_ratios"]); l++)
        config["compress_ratios"].push_back(0);
    for (const char* key : kDsparkKeys) config[key] = before[key];
    for (Json& target : config["dspark_target_layer_ids"])  // as far from the end as they were
        target = std::max<int64_t>(0, target.get<int64_t>() - old_layers + layers);
}

}  // namespace spillway::deepseek_v4
