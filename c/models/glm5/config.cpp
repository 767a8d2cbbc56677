#include <nlohmann/json.hpp>

#include "models/glm5/glm5.h"

namespace spillway::glm5 {

static void require_true(const Fields& f, std::initializer_list<const char*> keys) {
    for (const char* key : keys) expect(f, boolean(f, key, true), key, "is false, which is not supported");
}

// What a config without indexer_types implies.
static std::vector<bool> read_indexer_pattern(const Fields& f, int64_t layers) {
    const std::string pattern = text(f, "index_topk_pattern", "");
    expect(
        f,
        pattern.empty() || (std::ssize(pattern) >= layers && pattern.find_first_not_of("FS") == pattern.npos),
        "index_topk_pattern", "must have an F or an S for each layer");
    const int64_t offset = integer(f, "index_skip_topk_offset", 0, kMaxLayers, 2),
                  period = integer(f, "index_topk_freq", 1, kMaxLayers, 1);
    std::vector<bool> has_indexer(layers);
    for (int64_t l = 0; l < layers; l++)
        has_indexer[l] =
            l < std::ssize(pattern) ? pattern[l] == 'F' : std::max<int64_t>(l - offset + 1, 0) % period == 0;
    return has_indexer;
}

static void read_indexer(const Fields& f, bool interleaves, Config& c) {
    c.indexer = indexer_config(f, c.mla.shared_dim);
    c.indexer_interleaves = boolean(f, "indexer_rope_interleave", interleaves);
    expect(f, c.mla.q_rank > 0, "q_lora_rank", "is missing");
    const std::vector<bool> implied = read_indexer_pattern(f, c.layers);
    c.has_indexer = layer_kinds(f, "indexer_types", c.layers, {"full"}, {"shared"});
    if (c.has_indexer.empty()) c.has_indexer = implied;
    expect(f, c.has_indexer[0], "indexer_types", "must give the first layer an indexer");
}

static void read_experts(const Fields& f, int64_t usual_dense_layers, Config& c) {
    const int64_t dense_layers = integer(f, "first_k_dense_replace", 0, kMaxLayers, usual_dense_layers);
    c.has_experts = layer_kinds(f, "mlp_layer_types", c.layers, {"sparse"}, {"dense"});
    for (int64_t l = std::ssize(c.has_experts); l < c.layers; l++) c.has_experts.push_back(l >= dense_layers);
    c.dense_hidden = integer(f, "intermediate_size", 1, kMaxWidth);
    c.experts = integer(f, "n_routed_experts", 1, kMaxExperts);
    c.expert_hidden = integer(f, "moe_intermediate_size", 1, kMaxWidth);
    c.shared_experts = integer(f, "n_shared_experts", 0, kMaxWidth / c.expert_hidden, 1);
    Routing& r = c.routing = deepseek_routing(f, Scoring::sigmoid, c.experts);
    r.groups = integer(f, "n_group", 1, std::max<int64_t>(1, c.experts / 2), 1);
    r.kept_groups = integer(f, "topk_group", 1, r.groups, r.groups);
    expect(f, c.experts % r.groups == 0, "n_group", "must divide n_routed_experts");
    expect(f, r.top_k <= c.experts / r.groups * r.kept_groups, "topk_group",
           "leaves fewer experts than a token chooses");
}

static void read_rope(const Fields& f, MlaConfig& mla) {
    expect(f, mla.shared_dim % 2 == 0, "qk_rope_head_dim", "must be even");
    const Fields scaling = rope_section(f);
    mla.rope = make_rope(mla.shared_dim, rope_theta(f), scaling, f);
    mla.rope_interleaves = boolean(f, "rope_interleave", true);
    expect(scaling, mla.rope.magnitude == 1, has(scaling, "attention_factor") ? "attention_factor" : "mscale",
           "would scale sine and cosine, which is not supported for this family");
    for (const Fields& where : {f, scaling}) number(where, "partial_rotary_factor", 1, 1, 1);
}

static void read_glm5_next(const Fields& f, Config& c) {
    require_true(f, {"mhc", "index_kpool_compress", "index_kpool_always_select_tail"});
    c.hyper = hyper_config(f, c.eps);
    c.hyper.listed_format = Format::bf16;
    c.activation = c.shared_activation = {.limit = float(number(f, "swiglu_limit", 0, 1e9))};
    integer(f, "qk_rope_head_dim", 0, 0);
    c.mla.lists_plain_kv_b = true;
    read_index_pool(f, "index_kpool", c.indexer);
    expect(f, std::ranges::count(c.has_indexer, false) == 0, "indexer_types", "may hold only full");

    const Fields linear = section(f, "linear_attn_config");
    c.kda = kda_config(linear, c.eps);
    c.kda.lists_like_kimi = false;
    expect(linear, has(linear, "gate_lower_bound"), "gate_lower_bound", "is missing");
    c.uses_kda = layer_kinds(f, "layer_types", c.layers, {"linear_attention"},
                             {"deepseek_sparse_attention", "indexed_attention", "full_attention"});
    expect(f, !c.uses_kda.empty() || has(linear, "kda_layers"), "layer_types", "is missing");
    if (c.uses_kda.empty()) c.uses_kda = listed_layers(linear, "kda_layers", c.layers, 0);
    c.has_indexer = c.uses_kda;
    c.has_indexer.flip();
}

static void read_hy4(const Fields& f, Config& c) {
    require_true(f, {"enable_ihc", "gated_mla", "learnable_sink", "use_mla", "use_dsa"});
    expect(f, text(f, "gating_type", "elementwise") == "elementwise", "gating_type", "must be elementwise");
    expect(f, has(f, "indexer_types"), "indexer_types", "is missing");
    const auto eps = float(number(f, "hc_eps", 0, 1));
    c.hyper = {.streams = integer(f, "hc_mult", 1, kMaxStreams),
               .eps = eps,
               .norm_eps = c.eps,
               .post_scale = float(number(f, "hc_magnitude", 0, 1e3)),
               .post_eps = eps};
    c.activation = {.limit = float(number(f, "swiglu_limit", 0, 1e9))};
    c.mla.output_gate = "linear_gate";
    c.mla.sinks = "learnable_sink_param";
}

static const Packing* listed_packing(const Fields& config, Variant variant) {
    if (is_block_fp8(config)) return variant == Variant::hy4 ? &kWeightScaleFp8 : &kScaleInvFp8;
    const Fields quantization = section(section(config, "quantization_config"), "quantization");
    return text(quantization, "quant_algo", "") == "MXFP8" ? &kWeightScaleMxfp8 : nullptr;
}

Config read_config(const Fields& config) {
    const std::string type = text(config, "model_type");
    const Fields f = sizes_of(config);
    Config c = {type == "glm5_next"         ? Variant::glm5_next
                : type.starts_with("hy_v4") ? Variant::hy4
                                            : Variant::glm5};
    const bool is_lite = type == "glm4_moe_lite", is_deepseek = type == "deepseek_v32";
    c.vocab = integer(f, "vocab_size", 1, kMaxVocab);
    c.hidden = integer(f, "hidden_size", 1, c.variant == Variant::glm5 ? kMaxWidth : kMaxWidth / kMaxStreams);
    c.layers = integer(f, "num_hidden_layers", 1, kMaxLayers);
    c.max_context = integer(f, "max_position_embeddings", 1, kMaxContext);
    c.eps = float(number(f, "rms_norm_eps", 1e-30, 1, is_deepseek ? 1e-6 : 1e-5));
    c.packing = listed_packing(config, c.variant);
    expect(f, !boolean(f, "attention_bias", false), "attention_bias", "is true, which is not supported");

    c.mla = mla_config(f);
    if (c.variant != Variant::glm5_next) read_rope(f, c.mla);
    // Engines disagree on the latent norms. These follow the ones that the vendors recommend, and
    // transformers for GLM-4.7-Flash.
    c.mla.eps = is_lite ? 1e-6f : c.eps;

    c.uses_kda.resize(c.layers);
    c.has_indexer.resize(c.layers);
    if (!is_lite) read_indexer(f, !is_deepseek, c);
    read_experts(f, is_lite || c.variant == Variant::hy4 ? 1 : 3, c);
    if (c.variant == Variant::glm5_next) read_glm5_next(f, c);
    if (c.variant == Variant::hy4) read_hy4(f, c);
    c.uses_kda.push_back(false);
    c.has_indexer.push_back(!is_lite);
    c.has_experts.push_back(true);
    return c;
}

Status resize_config(Json& config, int64_t layers, int64_t experts) {
    keep_layers(config, layers, {"indexer_types", "mlp_layer_types", "layer_types"});
    if (layers && config.contains("linear_attn_config"))
        keep_numbers(config["linear_attn_config"], layers, {"kda_layers", "full_attn_layers"});
    config["num_nextn_predict_layers"] = 0;
    if (!experts) return {};
    set_experts(config, "n_routed_experts", "num_experts_per_tok", experts);
    if (config.value("n_group", Json()).is_number() &&
        config.value("topk_group", Json()).is_number()) {  // too few experts for the groups: do without
        const auto groups = config["n_group"].get<int64_t>();
        if (experts % groups != 0 || experts / groups < 2 ||
            config["num_experts_per_tok"] > experts / groups * config["topk_group"].get<int64_t>())
            config["n_group"] = config["topk_group"] = 1;
    }
    return {};
}

void announce_head(Json& config, const Json&) { config["num_nextn_predict_layers"] = 1; }

}  // namespace spillway::glm5
