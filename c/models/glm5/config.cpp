#include <nlohmann/json.hpp>

#include "blocks/moe.h"
#include "models/glm5/glm5.h"

namespace spillway::glm5 {

// A list of two words, one for each layer; or, if there is no list, what `otherwise` says of each.
template <class Otherwise>
static std::vector<bool> read_kinds(const Fields& f, const char* key, const char* yes, const char* no,
                                    int64_t layers, const Otherwise& otherwise) {
    const std::vector<std::string> words = texts(f, key);
    std::vector<bool> kinds(layers);
    for (int64_t l = 0; l < layers; l++) {
        const std::string word = words.empty()           ? (otherwise(l) ? yes : no)
                                 : l < std::ssize(words) ? words[l]
                                                         : "";
        expect(f, word == yes || word == no, key,
               strf("must say %s or %s for each of %ld layers", yes, no, layers));
        kinds[l] = word == yes;
    }
    return kinds;
}

static void read_indexer(const Fields& f, bool is_glm, Config& c) {
    c.indexer = indexer_config(f, c.mla.shared_dim);
    c.indexer_interleaves = boolean(f, "indexer_rope_interleave", is_glm);
    expect(f, c.mla.q_rank > 0, "q_lora_rank", "is missing");
    const std::string pattern = text(f, "index_topk_pattern", "");
    expect(f,
           pattern.empty() ||
               (std::ssize(pattern) >= c.layers && pattern.find_first_not_of("FS") == pattern.npos),
           "index_topk_pattern", "must have an F or an S for each layer");
    const int64_t offset = integer(f, "index_skip_topk_offset", 0, kMaxLayers, 2),
                  period = integer(f, "index_topk_freq", 1, kMaxLayers, 1);
    c.has_indexer = read_kinds(f, "indexer_types", "full", "shared", c.layers, [&](int64_t l) {
        return l < std::ssize(pattern) ? pattern[l] == 'F'
                                       : std::max<int64_t>(l - offset + 1, 0) % period == 0;
    });
    expect(f, c.has_indexer[0], "indexer_types", "must give the first layer an indexer");
}

static void read_experts(const Fields& f, Config& c) {
    const int64_t dense_layers =
        integer(f, "first_k_dense_replace", 0, kMaxLayers, text(f, "model_type") == "glm4_moe_lite" ? 1 : 3);
    c.has_experts = read_kinds(f, "mlp_layer_types", "sparse", "dense", c.layers,
                               [&](int64_t l) { return l >= dense_layers; });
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

Config read_config(const Fields& f) {
    const std::string type = text(f, "model_type");
    Config c = {};
    c.vocab = integer(f, "vocab_size", 1, kMaxVocab);
    c.hidden = integer(f, "hidden_size", 1, kMaxWidth);
    c.layers = integer(f, "num_hidden_layers", 1, kMaxLayers);
    c.max_context = integer(f, "max_position_embeddings", 1, kMaxContext);
    c.eps = float(number(f, "rms_norm_eps", 1e-30, 1, type == "deepseek_v32" ? 1e-6 : 1e-5));
    c.is_fp8 = is_block_fp8(f);
    expect(f, !boolean(f, "attention_bias", false), "attention_bias", "is true, which is not supported");

    c.mla = mla_config(f);
    expect(f, c.mla.shared_dim % 2 == 0, "qk_rope_head_dim", "must be even");
    const Fields scaling = rope_section(f);
    c.mla.rope = make_rope(c.mla.shared_dim, rope_theta(f), scaling, f);
    c.mla.rope_interleaves = boolean(f, "rope_interleave", true);
    expect(scaling, c.mla.rope.magnitude == 1,
           has(scaling, "attention_factor") ? "attention_factor" : "mscale",
           "would scale sine and cosine, which is not supported for this family");
    for (const Fields& where : {f, scaling}) number(where, "partial_rotary_factor", 1, 1, 1);
    // Engines disagree on the latent norms. These follow the ones that the vendor recommends for GLM-5, and
    // transformers for GLM-4.7-Flash.
    c.mla.eps = type == "glm4_moe_lite" ? 1e-6f : c.eps;

    c.has_indexer.resize(c.layers);
    if (type != "glm4_moe_lite") read_indexer(f, type == "glm_moe_dsa", c);
    read_experts(f, c);
    c.has_indexer.push_back(c.indexer.top_k > 0);
    c.has_experts.push_back(true);
    return c;
}

Status resize_config(Json& config, int64_t layers, int64_t experts) {
    keep_layers(config, layers, {"indexer_types", "mlp_layer_types", "layer_types"});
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
