#include "models/gguf_config.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "models/family.h"
#include "store/gguf.h"
#include "store/gguf_names.h"
#include "tables/bind.h"
#include "text/generation_file.h"

namespace spillway {

namespace {

struct Key {
    const char* gguf;     // after "ARCHITECTURE."
    const char* pointer;  // into the config
    bool is_needed = true;
};

struct Translation {
    Fields f;  // the architecture's keys, without its name
    const Checkpoint& checkpoint;
    Json config = {};
    int64_t layers = 0;
};

struct Architecture {
    std::string_view name;
    const char* model_type;
    void (*translate)(Translation& t);
};

}  // namespace

constexpr bool kOptional = false;

// A list with one value for all layers counts as that value.
static void copy_keys(Translation& t, std::initializer_list<Key> keys) {
    for (const Key& key : keys) {
        expect(t.f, has(t.f, key.gguf) || !key.is_needed, key.gguf, "is missing");
        if (!has(t.f, key.gguf)) continue;
        const Json& value = (*t.f.object)[key.gguf];
        const bool is_alike = value.is_array() && !value.empty() &&
                              std::count(value.begin(), value.end(), value[0]) == std::ssize(value);
        t.config[Json::json_pointer(key.pointer)] = is_alike ? value[0] : value;
    }
}

static void refuse_keys(const Translation& t, std::initializer_list<const char*> keys) {
    for (const char* key : keys)
        expect(t.f, !has(t.f, key) || (*t.f.object)[key] == 0, key, "is not supported for this architecture");
}

// Whether any layer has it.
static bool has_tensor(const Translation& t, const char* name) {
    for (int64_t l = 0; l < t.layers; l++)
        if (t.checkpoint.by_name.contains(strf("blk.%ld.%s.weight", l, name))) return true;
    return false;
}

// For each layer, `yes` where the list has true or a number other than 0. One value stands for all layers.
static Json layer_words(const Translation& t, const char* key, const char* yes, const char* no) {
    const Json list = t.f.object->value(key, Json());
    const bool is_whole = list.is_array() ? std::ssize(list) >= t.layers : !list.is_null();
    expect(t.f, is_whole, key, strf("must have an entry for each of %ld layers", t.layers));
    Json words = Json::array();
    for (int64_t l = 0; l < t.layers && is_whole; l++) {
        const Json& flag = list.is_array() ? list[l] : list;
        const bool is_set = flag.is_boolean() ? flag.get<bool>() : flag != 0;
        words.push_back(is_set ? yes : no);
    }
    return words;
}

static void rope_scaling(Translation& t) {
    constexpr const char *kFactor = "rope.scaling.factor",
                         *kLogMultiplier = "rope.scaling.yarn_log_multiplier";
    const bool has_factor = number(t.f, kFactor, 0, 1e6, 0) > 0;
    const char* implied = has(t.f, "rope.scaling.yarn_beta_fast") ? "yarn" : has_factor ? "linear" : "none";
    const std::string type = text(t.f, "rope.scaling.type", implied);
    if (type == "none") return;
    t.config["rope_scaling"]["rope_type"] = type;
    copy_keys(t, {{kFactor, "/rope_scaling/factor", kOptional},
                  {"rope.scaling.original_context_length", "/rope_scaling/original_max_position_embeddings",
                   kOptional},
                  {"rope.scaling.yarn_beta_fast", "/rope_scaling/beta_fast", kOptional},
                  {"rope.scaling.yarn_beta_slow", "/rope_scaling/beta_slow", kOptional},
                  {"rope.scaling.yarn_truncate", "/rope_scaling/truncate", kOptional},
                  {"rope.scaling.yarn_attn_factor", "/rope_scaling/attention_factor", kOptional}});
    for (const char* key : {"rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"})
        number(t.f, key, 1, 1, 1);
    if (!has(t.f, kLogMultiplier)) return;
    for (const char* key : {"mscale", "mscale_all_dim"})
        t.config["rope_scaling"][key] = 10 * number(t.f, kLogMultiplier, 0, 10);
}

static void every_model(Translation& t) {
    const int64_t blocks = integer(t.f, "block_count", 1, kMaxLayers);
    const int64_t draft_layers = integer(t.f, "nextn_predict_layers", 0, blocks - 1, 0);
    t.config["num_hidden_layers"] = t.layers = blocks - draft_layers;
    t.config["num_nextn_predict_layers"] = draft_layers;
    t.config["tie_word_embeddings"] = true;  // a head that is stored is used all the same
    copy_keys(t, {{"context_length", "/max_position_embeddings"},
                  {"embedding_length", "/hidden_size"},
                  {"feed_forward_length", "/intermediate_size", kOptional},
                  {"attention.head_count", "/num_attention_heads"},
                  {"attention.layer_norm_rms_epsilon", "/rms_norm_eps"},
                  {"attention.causal", "/is_causal", kOptional},
                  {"rope.freq_base", "/rope_theta", kOptional}});
    rope_scaling(t);
}

// Returns the rows of each head, of all tables.
static std::vector<int64_t> ngram_heads(Translation& t) {
    std::vector<int64_t> sizes = integers(t.f, "ple.head_vocab_sizes", 1, kMaxTableRows);
    expect(t.f, !sizes.empty(), "ple.head_vocab_sizes", "is missing");
    if (sizes.empty()) sizes = {1};
    t.config[kHeadSizesKey] = sizes;
    return sizes;
}

// ---- Grouped-query attention

// Returns the width of a head.
static int64_t grouped_queries(Translation& t) {
    copy_keys(t, {{"attention.head_count_kv", "/num_key_value_heads", kOptional}});
    const int64_t usual =
        integer(t.f, "embedding_length", 1, kMaxWidth) / integer(t.f, "attention.head_count", 1, kMaxWidth);
    const int64_t width = integer(t.f, "attention.key_length", 1, kMaxWidth, std::max<int64_t>(usual, 1));
    integer(t.f, "attention.value_length", width, width, width);
    refuse_keys(t, {"attention.sliding_window", "attention.rope_pattern"});
    t.config["head_dim"] = width;
    return width;
}

static void dense_or_mixed(Translation& t) {
    const int64_t width = grouped_queries(t);
    integer(t.f, "rope.dimension_count", width, width, width);
    copy_keys(t, {{"expert_count", "/num_local_experts", kOptional},
                  {"expert_used_count", "/num_experts_per_tok", kOptional}});
}

static void llama(Translation& t) {
    dense_or_mixed(t);
    refuse_keys(t, {"expert_count", "attention.scale"});
}

static void qwen3_moe(Translation& t) {
    dense_or_mixed(t);
    copy_keys(t, {{"expert_feed_forward_length", "/moe_intermediate_size"}});
    t.config["norm_topk_prob"] = true;
}

static void granite(Translation& t) {
    dense_or_mixed(t);
    copy_keys(t, {{"attention.scale", "/attention_multiplier"},
                  {"embedding_scale", "/embedding_multiplier", kOptional},
                  {"residual_scale", "/residual_multiplier", kOptional},
                  {"logit_scale", "/logits_scaling", kOptional}});
    refuse_keys(t, {"expert_shared_feed_forward_length"});
    expect(t.f, boolean(t.f, "rope.scaling.finetuned", true), "rope.scaling.finetuned",
           "is false, which means no rope and is not supported");
}

static void qwen3_5_moe(Translation& t) {
    const int64_t width = grouped_queries(t);
    // Half a column more, so that rounding down gives the count again.
    t.config["partial_rotary_factor"] =
        std::min(1.0, (double(integer(t.f, "rope.dimension_count", 2, width)) + 0.5) / double(width));
    t.config["mtp_num_hidden_layers"] = t.config["num_nextn_predict_layers"];
    copy_keys(t, {{"expert_count", "/num_experts"},
                  {"expert_used_count", "/num_experts_per_tok"},
                  {"expert_feed_forward_length", "/moe_intermediate_size"},
                  {"expert_shared_feed_forward_length", "/shared_expert_intermediate_size"},
                  {"full_attention_interval", "/full_attention_interval", kOptional},
                  {"ssm.conv_kernel", "/linear_conv_kernel_dim"},
                  {"ssm.state_size", "/linear_key_head_dim"},
                  {"ssm.group_count", "/linear_num_key_heads"},
                  {"ssm.time_step_rank", "/linear_num_value_heads"}});
    t.config["linear_value_head_dim"] =
        integer(t.f, "ssm.inner_size", 1, kMaxWidth) / integer(t.f, "ssm.time_step_rank", 1, kMaxWidth);
    if (has(t.f, "attention.recurrent_layers"))
        t.config["layer_types"] =
            layer_words(t, "attention.recurrent_layers", "linear_attention", "full_attention");
}

static void qwen4_exp(Translation& t) {
    qwen3_5_moe(t);
    Json& c = t.config;
    copy_keys(t, {{"hyper_connection.count", "/hc_count"},
                  {"hyper_connection.low_rank", "/hc_lowrank"},
                  {"attention.indexer.head_count", "/indexer_n_heads"},
                  {"attention.indexer.key_length", "/indexer_head_dim"},
                  {"attention.indexer.top_k", "/indexer_budget"}});
    c["output_gate_type"] = "sigmoid";
    for (const int64_t ratio : integers(t.f, "attention.compress_ratios", 0, kPageRows))
        if (ratio > 0) c["indexer_compress_ratio"] = ratio;
    if (!has(t.f, "ple.layers")) return;
    for (const int64_t layer : integers(t.f, "ple.layers", 0, t.layers - 1))
        c["ple_layer_ids"].push_back(layer + 1);
    copy_keys(t, {{"ple.ngram_size", "/ngram_size"},
                  {"ple.heads_per_ngram", "/heads_per_ngram"},
                  {"ple.conv_kernel", "/ple_conv_kernel_size"}});
    const std::vector<int64_t> sizes = ngram_heads(t);
    const auto table = t.checkpoint.by_name.find("per_layer_token_embd.weight");
    const int64_t cols = table == t.checkpoint.by_name.end() ? 1 : table->second.tensor->shape.dims[1];
    c["ngram_vocab_size_base"] = sizes[0];
    c["ple_embed_dim"] = std::ssize(sizes) * std::min(cols, kMaxWidth);
    c[kMultipliersKey] = integers(t.f, "ple.layer_multipliers", 0, INT64_MAX);
    c["eos_token_id"].insert(c["eos_token_id"].begin(), integer(t.f, "ple.eos_token_id", 0, kMaxVocab));
}

// ---- Latent attention

// key_length, value_length and head_count_kv describe llama.cpp's cache.
static void latent_attention(Translation& t) {
    copy_keys(t, {{"attention.q_lora_rank", "/q_lora_rank", kOptional},
                  {"attention.kv_lora_rank", "/kv_lora_rank"},
                  {"attention.value_length_mla", "/v_head_dim"},
                  {"rope.dimension_count", "/qk_rope_head_dim"}});
    const int64_t shared = integer(t.f, "rope.dimension_count", 0, kMaxKeyWidth);
    t.config["qk_nope_head_dim"] = integer(t.f, "attention.key_length_mla", shared + 1, kMaxWidth) - shared;
}

constexpr int64_t kSigmoidGating = 2, kSqrtSoftplusGating = 4;

static void deepseek_experts(Translation& t, int64_t gating) {
    integer(t.f, "expert_gating_func", gating, gating, gating);
    t.config["norm_topk_prob"] = boolean(t.f, "expert_weights_norm", false);
    t.config["routed_scaling_factor"] = number(t.f, "expert_weights_scale", 1e-6, 1e6, 1);
    t.config["first_k_dense_replace"] = integer(t.f, "leading_dense_block_count", 0, kMaxLayers, 0);
    t.config["swiglu_limit"] = 0;
    copy_keys(t, {{"expert_count", "/n_routed_experts"},
                  {"expert_used_count", "/num_experts_per_tok"},
                  {"expert_feed_forward_length", "/moe_intermediate_size"},
                  {"expert_shared_count", "/n_shared_experts"},
                  {"expert_group_count", "/n_group", kOptional},
                  {"expert_group_used_count", "/topk_group", kOptional},
                  {"swiglu_clamp_exp", "/swiglu_limit", kOptional}});
}

static void indexer(Translation& t) {
    copy_keys(t, {{"attention.indexer.head_count", "/index_n_heads"},
                  {"attention.indexer.key_length", "/index_head_dim"},
                  {"attention.indexer.top_k", "/index_topk"}});
}

static void hyper_connections(Translation& t) {
    copy_keys(t, {{"hyper_connection.count", "/hc_mult"},
                  {"hyper_connection.epsilon", "/hc_eps"},
                  {"hyper_connection.sinkhorn_iterations", "/hc_sinkhorn_iters", kOptional},
                  {"hyper_connection.magnitude", "/hc_magnitude", kOptional}});
}

// A layer of KDA has no heads of keys and values.
static void kda(Translation& t) {
    copy_keys(t, {{"attention.head_count", "/linear_attn_config/num_heads"},
                  {"kda.head_dim", "/linear_attn_config/head_dim"},
                  {"ssm.conv_kernel", "/linear_attn_config/short_conv_kernel_size"},
                  {"kda.gate_lower_bound", "/linear_attn_config/gate_lower_bound", kOptional}});
    t.config["linear_attn_config"]["use_full_rank_gate"] = has_tensor(t, "ssm_g");
    t.config["layer_types"] = layer_words(t, "attention.head_count_kv", "full_attention", "linear_attention");
}

static void deepseek2(Translation& t) {
    latent_attention(t);
    deepseek_experts(t, kSigmoidGating);
}

static void deepseek_v32(Translation& t) {
    constexpr const char* kTypes = "attention.indexer.types";
    deepseek2(t);
    indexer(t);
    if (has(t.f, kTypes)) t.config["indexer_types"] = layer_words(t, kTypes, "full", "shared");
}

// Early conversions of GLM-5.2 do not say that only layers 0, 1, 2, 6, 10 and so on have an indexer. Its
// context tells it from GLM-5 and 5.1, whose every layer has one.
static void glm_dsa(Translation& t) {
    deepseek_v32(t);
    if (integer(t.f, "context_length", 1, kMaxContext) < 1 << 20) return;
    t.config["index_skip_topk_offset"] = 3;
    t.config["index_topk_freq"] = 4;
}

static void glm5_next(Translation& t) {
    deepseek_v32(t);
    hyper_connections(t);
    kda(t);
    copy_keys(t, {{"attention.indexer.kpool", "/index_kpool"},
                  {"attention.indexer.kpool_select_tail", "/index_kpool_always_select_tail", kOptional}});
}

static void hy_v4(Translation& t) {
    deepseek_v32(t);
    hyper_connections(t);
}

static void kimi_k3(Translation& t) {
    deepseek2(t);
    kda(t);
    Json& c = t.config;
    for (const auto& [key, from] : {std::pair("num_experts", "n_routed_experts"),
                                    {"num_experts_per_token", "num_experts_per_tok"},
                                    {"num_shared_experts", "n_shared_experts"},
                                    {"moe_renormalize", "norm_topk_prob"}})
        c[key] = c.value(from, Json());
    copy_keys(t, {{"expert_latent_length", "/routed_expert_hidden_size", kOptional},
                  {"attn_res.block_size", "/attn_res_block_size"},
                  {"activation.situ_beta", "/activation_situ_beta"},
                  {"activation.situ_linear_beta", "/activation_situ_linear_beta"}});
    c["hidden_act"] = "situ";
    c["mla_use_nope"] = true;
    c["mla_use_output_gate"] = has_tensor(t, "attn_gate");
    c["latent_moe_use_norm"] = has_tensor(t, "ffn_routed_norm");
    for (int64_t number = 1; const Json& type : Json(c["layer_types"]))
        c["linear_attn_config"][type == "full_attention" ? "full_attn_layers" : "kda_layers"].push_back(
            number++);
}

static void kimi_k31(Translation& t) {
    kimi_k3(t);
    copy_keys(t, {{"attention.indexer.head_count", "/dsa_config/index_num_heads"},
                  {"attention.indexer.key_length", "/dsa_config/index_head_dim"},
                  {"attention.indexer.top_k", "/dsa_config/index_topk"}});
    t.config["dsa_config"]["dsa_layers"] = t.config["linear_attn_config"].value("full_attn_layers", Json());
    t.config["dsa_config"]["index_k_norm_type"] = "layernorm";
}

// ---- DeepSeek V4

static void deepseek4(Translation& t) {
    deepseek_experts(t, kSqrtSoftplusGating);
    indexer(t);
    hyper_connections(t);
    copy_keys(t, {{"attention.key_length", "/head_dim"},
                  {"rope.dimension_count", "/qk_rope_head_dim"},
                  {"attention.q_lora_rank", "/q_lora_rank"},
                  {"attention.sliding_window", "/sliding_window"},
                  {"attention.output_group_count", "/o_groups"},
                  {"attention.output_lora_rank", "/o_lora_rank"},
                  {"attention.compress_rope_freq_base", "/compress_rope_theta"},
                  {"hash_layer_count", "/num_hash_layers"}});
    t.config["compress_ratios"] = integers(t.f, "attention.compress_ratios", 0, kPageRows);
    t.config["num_nextn_predict_layers"] = 0;  // the converter puts the head in a file of its own
}

static void engrams(Translation& t) {
    const std::vector<int64_t> layers = integers(t.f, "ple.layers", 0, t.layers - 1);
    if (layers.empty()) return;
    copy_keys(t, {{"ple.ngram_size", "/engram_max_ngram_size"},
                  {"ple.heads_per_ngram", "/engram_n_heads"},
                  {"embedding_length_per_layer_input", "/engram_head_dim"},
                  {"engram.pad_token_id", "/engram_pad_token_id"}});
    const std::vector<int64_t> sizes = ngram_heads(t),
                               classes = integers(t.f, "engram.token_map", 0, kMaxVocab);
    expect(t.f, !classes.empty(), "engram.token_map", "is missing");
    std::vector<int64_t> rows(layers.size());
    for (size_t head = 0; head < sizes.size(); head++)
        rows[head * layers.size() / sizes.size()] += sizes[head];
    t.config[kClassesKey] = classes;
    t.config["engram_layer_ids"] = layers;
    t.config["engram_vocab_size"] = sizes[0];
    t.config["engram_num_embeddings"] = rows;
    t.config["engram_compressed_vocab_size"] = classes.empty() ? 1 : std::ranges::max(classes) + 1;
}

static void deepseek41(Translation& t) {
    deepseek4(t);
    engrams(t);
    t.config["kv_source_layer_ids"] = integers(t.f, "attention.kv_source_layers", 0, kMaxLayers);
    t.config["index_source_layer_ids"] = integers(t.f, "attention.indexer.source_layers", 0, kMaxLayers);
    copy_keys(t, {{"attention.indexer.candidate_source_layer", "/candidate_source_layer_id", kOptional},
                  {"attention.indexer.candidate_top_k_blocks", "/candidate_topk_blocks", kOptional},
                  {"attention.indexer.candidate_block_size", "/candidate_block_size", kOptional}});
}

constexpr Architecture kArchitectures[] = {
    {"llama", "llama", llama},
    {"qwen3", "qwen3", llama},
    {"qwen3moe", "qwen3_moe", qwen3_moe},
    {"granite", "granite", granite},
    {"granitemoe", "granitemoe", granite},
    {"qwen35moe", "qwen3_5_moe", qwen3_5_moe},
    {"qwen4exp", "qwen4_exp", qwen4_exp},
    {"deepseek2", "glm4_moe_lite", deepseek2},
    {"deepseek32", "deepseek_v32", deepseek_v32},
    {"glm-dsa", "glm_moe_dsa", glm_dsa},
    {"glm5-next", "glm5_next", glm5_next},
    {"hy_v4", "hy_v4", hy_v4},
    {"kimi-k3", "kimi_k3", kimi_k3},
    {"kimi-k31", "kimi_k31", kimi_k31},
    {"deepseek4", "deepseek_v4", deepseek4},
    {"deepseek41", "deepseek_v41", deepseek41},
};

static Status find_architecture(const std::string& path, const Json& metadata, const Architecture** found) {
    Status status;
    const Fields f = fields_of(metadata, path, &status);
    const std::string name = text(f, "general.architecture"), type = text(f, "general.type", "model");
    expect(f, type == "model", "general.type", strf("is %.40s; only a model can be run", type.c_str()));
    *found = std::ranges::find(kArchitectures, name, &Architecture::name);
    if (!status.ok() || *found != std::end(kArchitectures)) return status;
    std::string supported;
    for (const Architecture& known : kArchitectures)
        supported.append(supported.empty() ? "" : ", ").append(known.name);
    return fail("%s: the architecture %.60s is not supported in GGUF; these are: %s", path.c_str(),
                name.c_str(), supported.c_str());
}

// A tensor that was left unread, such as a bias, would change the result without a word.
static Status check_tensors(const Checkpoint& checkpoint, Json& config) {
    for (const Shard& shard : checkpoint.shards)
        for (const StoredTensor& tensor : shard.tensors)
            if (!is_known_gguf_tensor(tensor.name))
                return fail("%s holds the tensor %.200s, which is not supported", shard.file.path.c_str(),
                            tensor.name.c_str());
    const auto embedding = checkpoint.by_name.find("token_embd.weight");
    if (embedding == checkpoint.by_name.end())
        return fail("%s lacks token_embd.weight", checkpoint.folder.c_str());
    config["vocab_size"] = embedding->second.tensor->shape.dims[0];
    return {};
}

Status gguf_config(const std::string& path, Json* config) {
    Checkpoint checkpoint;
    Json metadata, own = Json::object();
    const Architecture* architecture = nullptr;
    TRY(checkpoint_open(path, &checkpoint));
    TRY(read_gguf_metadata(path, GgufLists::no_vocabulary, &metadata));
    TRY(find_architecture(path, metadata, &architecture));
    const std::string prefix = std::string(architecture->name) + '.';
    for (const auto& [key, value] : metadata.items())
        if (key.starts_with(prefix)) own[key.substr(prefix.size())] = value;

    Status status;
    Translation t = {{&own, path + ": " + prefix, &status}, checkpoint};
    t.config["model_type"] = architecture->model_type;
    t.config["eos_token_id"] = gguf_generation_config(metadata)["eos_token_id"];
    every_model(t);
    architecture->translate(t);
    TRY(status);
    TRY(check_tensors(checkpoint, t.config));
    *config = std::move(t.config);
    return {};
}

}  // namespace spillway
