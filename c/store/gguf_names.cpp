#include "store/gguf_names.h"

#include <algorithm>
#include <span>

#include "base/status.h"

namespace spillway {

namespace {

// Both names lack ".weight", which GGUF's has unless it ends in ".bias" or is ssm_a.
struct Renaming {
    std::string_view published, gguf;
    Stored stored = Stored::as_is;
};

}  // namespace

// After "model.", "language_model." or both.
constexpr Renaming kOutsideLayers[] = {
    {"embed_tokens", "token_embd"},
    {"embed", "token_embd"},
    {"norm", "output_norm"},
    {"lm_head", "output"},
    {"head", "output"},
    {"rope_freqs", "rope_freqs"},
    {"output_attn_res_norm", "output_res_score", Stored::in_product},
    {"output_attn_res_proj", "output_res_score"},
    {"hc_head_fn", "output_hc_fn"},
    {"hc_head_base", "output_hc_base"},
    {"hc_head_scale", "output_hc_scale"},
    {"hyper_connection_mixer.hc_norm", "output_hc_norm"},
    {"hyper_connection_mixer.input_mix_weight_down", "output_hc_down"},
    {"hyper_connection_mixer.input_mix_weight_up", "output_hc_up"},
    {"ngram_tables", "per_layer_token_embd"},
};

// After "layers.N.", "blk.N." and the renamings of kModules.
constexpr Renaming kInLayers[] = {
    {"input_layernorm", "attn_norm"},
    {"attn_norm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"post_attention_layernorm", "post_attention_norm"},
    {"ffn_norm", "ffn_norm"},

    {"attn.q_proj", "attn_q"},
    {"attn.k_proj", "attn_k"},
    {"attn.v_proj", "attn_v"},
    {"attn.q_proj", "attn_qkv", Stored::first_rows},
    {"attn.k_proj", "attn_qkv", Stored::middle_rows},
    {"attn.v_proj", "attn_qkv", Stored::last_rows},
    {"attn.o_proj", "attn_output"},
    {"attn.q_norm", "attn_q_norm"},
    {"attn.k_norm", "attn_k_norm"},

    // Latent attention
    {"attn.q_a_proj", "attn_q_a"},
    {"attn.q_a_layernorm", "attn_q_a_norm"},
    {"attn.q_b_proj", "attn_q_b"},
    {"attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"attn.kv_a_layernorm", "attn_kv_a_norm"},
    {"attn.kv_b_proj", "attn_kv_b"},
    {"attn.k_b_proj", "attn_k_b"},
    {"attn.v_b_proj", "attn_v_b"},
    {"attn.g_proj", "attn_gate"},
    {"attn.linear_gate", "attn_gate"},
    {"attn.learnable_sink_param", "attn_sinks"},

    // DeepSeek V4's attention
    {"attn.wq_a", "attn_q_a"},
    {"attn.q_norm", "attn_q_a_norm"},
    {"attn.wq_b", "attn_q_b"},
    {"attn.wkv", "attn_kv"},
    {"attn.kv_norm", "attn_kv_a_norm"},
    {"attn.wo_a", "attn_output_a"},
    {"attn.wo_b", "attn_output_b"},
    {"attn.attn_sink", "attn_sinks"},
    {"attn.compressor.wkv", "attn_compressor_kv"},
    {"attn.compressor.wgate", "attn_compressor_gate"},
    {"attn.compressor.ape", "attn_compressor_ape"},
    {"attn.compressor.norm", "attn_compressor_norm"},

    {"attn.indexer.wq_b", "indexer.attn_q_b"},
    {"attn.indexer.wk", "indexer.attn_k"},
    {"attn.indexer.k_norm", "indexer.k_norm"},
    {"attn.indexer.k_norm.bias", "indexer.k_norm.bias"},
    {"attn.indexer.weights_proj", "indexer.proj"},
    {"attn.indexer.q_proj", "indexer.q_proj"},
    {"attn.indexer.k_proj", "indexer.k_proj"},
    {"attn.indexer.q_layernorm", "indexer.q_norm"},
    {"attn.indexer.k_layernorm", "indexer.k_norm"},
    {"attn.indexer.index_kpool_compress_gate", "indexer_compressor_gate"},
    {"attn.indexer.index_kpool_compress_ape", "indexer_compressor_ape"},
    {"attn.indexer.compressor.wkv", "indexer_compressor_kv"},
    {"attn.indexer.compressor.wgate", "indexer_compressor_gate"},
    {"attn.indexer.compressor.ape", "indexer_compressor_ape"},
    {"attn.indexer.compressor.norm", "indexer_compressor_norm"},

    // KDA and Gated DeltaNet
    {"attn.q_conv1d", "ssm_conv1d_q"},
    {"attn.k_conv1d", "ssm_conv1d_k"},
    {"attn.v_conv1d", "ssm_conv1d_v"},
    {"attn.f_a_proj", "ssm_f_a"},
    {"attn.f_b_proj", "ssm_f_b"},
    {"attn.b_proj", "ssm_beta"},
    {"attn.g_proj", "ssm_g"},
    {"attn.g_a_proj", "ssm_g_a"},
    {"attn.g_b_proj", "ssm_g_b"},
    {"attn.dt_bias", "ssm_dt.bias"},
    {"attn.A_log", "ssm_a", Stored::negative_exp},
    {"attn.o_norm", "ssm_norm"},
    {"attn.in_proj_qkv", "attn_qkv"},
    {"attn.in_proj_z", "attn_gate"},
    {"attn.in_proj_a", "ssm_alpha"},
    {"attn.in_proj_b", "ssm_beta"},
    {"attn.in_proj_qkv", "attn_qkv_gate", Stored::first_rows},
    {"attn.in_proj_z", "attn_qkv_gate", Stored::last_rows},
    {"attn.in_proj_b", "ssm_beta_alpha", Stored::first_rows},
    {"attn.in_proj_a", "ssm_beta_alpha", Stored::last_rows},
    {"attn.conv1d", "ssm_conv1d"},
    {"attn.norm", "ssm_norm"},
    {"attn.out_proj", "ssm_out"},

    // MLPs. The stacks of experts have names of our own.
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.router.layer", "ffn_gate_inp"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"mlp.gate.bias", "exp_probs_b.bias"},
    {"mlp.gate.tid2eid", "ffn_gate_tid2eid"},
    {"experts.gate", "ffn_gate_exps"},
    {"experts.up", "ffn_up_exps"},
    {"experts.gate_up", "ffn_gate_up_exps"},
    {"experts.down", "ffn_down_exps"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {"mlp.shared_experts.w1", "ffn_gate_shexp"},
    {"mlp.shared_experts.w3", "ffn_up_shexp"},
    {"mlp.shared_experts.w2", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.routed_expert_down_proj", "ffn_routed_down"},
    {"mlp.routed_expert_up_proj", "ffn_routed_up"},
    {"mlp.routed_expert_norm", "ffn_routed_norm"},

    // Residuals
    {"self_attention_res_norm", "attn_res_score", Stored::in_product},
    {"self_attention_res_proj", "attn_res_score"},
    {"mlp_res_norm", "ffn_res_score", Stored::in_product},
    {"mlp_res_proj", "ffn_res_score"},
    {"hc_attn_fn", "hc_attn_fn"},
    {"hc_attn_base", "hc_attn_base"},
    {"hc_attn_scale", "hc_attn_scale"},
    {"hc_ffn_fn", "hc_ffn_fn"},
    {"hc_ffn_base", "hc_ffn_base"},
    {"hc_ffn_scale", "hc_ffn_scale"},
    {"attn_hyper_connection.hc_norm", "hc_attn_norm"},
    {"attn_hyper_connection.input_mix_weight_down", "hc_attn_down"},
    {"attn_hyper_connection.input_mix_weight_up", "hc_attn_up"},
    {"attn_hyper_connection.block_inject_weight", "hc_attn_inject"},
    {"attn_hyper_connection.input_mix_weight_down", "hc_attn_down_inject", Stored::first_rows},
    {"attn_hyper_connection.block_inject_weight", "hc_attn_down_inject", Stored::last_rows},
    {"mlp_hyper_connection.hc_norm", "hc_ffn_norm"},
    {"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"},
    {"mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"},
    {"mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"},
    {"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down_inject", Stored::first_rows},
    {"mlp_hyper_connection.block_inject_weight", "hc_ffn_down_inject", Stored::last_rows},

    // N-gram embeddings
    {"ple.key_proj", "ple_key"},
    {"ple.value_proj", "ple_value"},
    {"ple.norm_key", "ple_norm_key"},
    {"ple.norm_query", "ple_norm_query"},
    {"ple.norm_conv", "ple_norm_conv"},
    {"ple.conv1d", "ple_conv1d"},
    {"engram.wkv", "engram_kv"},
    {"engram.q_weight", "engram_gate"},
    {"engram.k_weight", "engram_gate", Stored::in_product},

    // MTP heads
    {"enorm", "nextn.enorm"},
    {"hnorm", "nextn.hnorm"},
    {"eh_proj", "nextn.eh_proj"},
    {"shared_head.norm", "nextn.shared_head_norm"},
    {"pre_fc_norm_embedding", "nextn.enorm"},
    {"pre_fc_norm_hidden", "nextn.hnorm"},
    {"fc", "nextn.eh_proj"},
    {"norm", "nextn.shared_head_norm"},
    {"hyper_connection_mixer.hc_norm", "nextn.hc_head_norm"},
    {"hyper_connection_mixer.input_mix_weight_down", "nextn.hc_head_down"},
    {"hyper_connection_mixer.input_mix_weight_up", "nextn.hc_head_up"},
};

// The families' words for one module, as the tables above spell it. They apply in turn.
constexpr std::pair<std::string_view, std::string_view> kModules[] = {
    {"language_model.", ""},
    {"model.", ""},
    {"language_model.", ""},
    {"hc_head.", ""},
    {"self_attn.", "attn."},
    {"linear_attn.", "attn."},
    {"block_sparse_moe.", "mlp."},
    {"ffn.", "mlp."},
    {"mlp.shared_expert.", "mlp.shared_experts."},
    {"hc_attn_layer.hc_pre.hc", "hc_attn"},
    {"hc_mlp_layer.hc_pre.hc", "hc_ffn"},
};

// A draft head's copies of the embedding and the head, and the routers' bias for images.
constexpr std::string_view kUnused[] = {"nextn.embed_tokens", "nextn.shared_head_head",
                                        "exp_probs_b_vl.bias"};

constexpr std::string_view kWeight = ".weight";

static std::string without_weight(const std::string& name) {
    return name.substr(0, name.size() - (name.ends_with(kWeight) ? kWeight.size() : 0));
}

// Removes "LABELN." from the start of the name, and gives N; or -1 if it does not start so.
static int64_t take_layer(std::string& name, std::string_view label) {
    if (!name.starts_with(label)) return -1;
    const int64_t layer = strtoll(name.c_str() + label.size(), nullptr, 10);
    name.erase(0, name.find('.', label.size()) + 1);
    return layer;
}

static void rename_modules(std::string& name) {
    for (const auto& [word, ours] : kModules)
        if (name.starts_with(word)) name.replace(0, word.size(), ours);
}

static std::span<const Renaming> table_for(int64_t layer) {
    return layer < 0 ? std::span<const Renaming>(kOutsideLayers) : kInLayers;
}

std::vector<GgufName> gguf_names(const std::string& name, int64_t layers) {
    constexpr std::string_view kDraft = "mtp.";
    const bool drafts = name.starts_with(kDraft);
    std::string rest = without_weight(name).substr(drafts ? kDraft.size() : 0);
    rename_modules(rest);
    int64_t layer = take_layer(rest, "layers.");
    if (drafts) layer = layers + std::max<int64_t>(layer, 0);
    rename_modules(rest);
    std::vector<GgufName> names;
    for (const auto& [published, gguf, stored] : table_for(layer)) {
        if (published != rest) continue;
        std::string full = (layer < 0 ? "" : strf("blk.%ld.", layer)).append(gguf);
        if (!gguf.ends_with(".bias") && gguf != "ssm_a") full += kWeight;
        names.push_back({full, stored});
    }
    return names;
}

bool is_known_gguf_tensor(const std::string& name) {
    std::string rest = without_weight(name);
    const int64_t layer = take_layer(rest, "blk.");
    return std::ranges::count(table_for(layer), rest, &Renaming::gguf) > 0 ||
           std::ranges::count(kUnused, rest) > 0;
}

}  // namespace spillway
