// Whole models against the oracles' logits, and their configs.
#include <nlohmann/json.hpp>

#include "gpu/vendor_rounding.h"
#include "models/manifest.h"

namespace spillway {

TEST_CASE("every family matches its oracle, on every backend and at any step") {
    for (const std::string name :
         {"kimi_k3", "kimi_k3-plain", "kimi_k3-defaults", "llama", "llama-linear", "qwen3", "qwen3-yarn",
          "qwen3_moe", "granitemoe", "glm5", "deepseek_v32", "glm4_moe_lite", "deepseek_v4", "qwen4_exp",
          "qwen3_5_moe", "glm5_next", "deepseek_v41", "kimi_k31", "hy_v4"}) {
        const Synthetic model(fixture(name));
        Json json;
        REQUIRE_OK(read_json(fixture(name) + "/tokens.json", &json));
        const auto tokens = json.get<Tokens>();
        const Logits want = npy_rows(fixture(name) + "/logits.npy", tokens.size());
        for (const MachineSettings& machine : every_machine()) {
            Runner exact(model.path, {.exact = true}, machine), rounded(model.path, {}, machine);
            const Device& first = exact.machine.devices.front();
            for (const size_t step : {tokens.size(), size_t(37), size_t(1)}) {
                INFO(name, " on ", first.description, " at step ", step);
                CHECK(errors(exact.logits(tokens, step), want).back() < 2e-4);
            }
            CHECK(errors(rounded.logits(tokens, 37), want)[tokens.size() / 2] < 5e-2);
            CHECK((exact.engine.runtime.experts.counts.pairs[int(first.backend)] > 0 &&
                   exact.engine.runtime.experts.counts.fallbacks == 0));
        }
    }
}

static Status list_tensors(const Json& json, Binder& binder) {
    ModelConfig config;
    TRY(config_from(json, "config.json", &config));
    StateLayout state;
    Network network;
    return bind_network(config, binder, state, &network);
}

TEST_CASE("manifests describe experts of the published size") {
    const std::tuple<const char*, int64_t, int64_t> known[] = {
        {"Kimi_K3", 92 * 896, 17'547'264},
        {"glm-5.3", 75 * 256, 37'757'952},
        {"glm-5.3-bf16", 75 * 256, 75'497'472},
        {"deepseek-v3.2", 58 * 256, 44'050'944},
        {"deepseek-v4-flash-0731", 43 * 256, 13'369'344},
        {"deepseek-v4-pro", 61 * 384, 35'094'528},
        {"deepseek-ai/DeepSeek-V4-Pro-0813", 61 * 384, 35'094'528},
        {"qwen3.8-flash-next-fp8", 48 * 512, 4'916'400},  // with its scales widened
        {"glm-5.3-flash", 42 * 288, 25'171'968},
        {"deepseek-v4.1-flash", 40 * 384, 18'800'640},
        {"kimi-k3.1-pro", 92 * 896, 17'547'264},
        {"hy4-preview-fp8", 77 * 256, 38'928'384},
        {"hy4", 77 * 256, 75'497'472},
        {"qwen3.6-35b-a3b", 40 * 256, 6'291'456},
        {kStarterModel, 0, 0}};
    for (const auto& [name, experts, bytes] : known) {
        Json manifest;
        REQUIRE(find_manifest(name, &manifest));
        Binder binder;
        REQUIRE_OK(list_tensors(manifest["config"], binder));
        int64_t total = 0;
        for (const ListedTensor& t : binder.listing) {
            const int64_t cols = t.shape.dims[t.shape.rank - 1];
            if (t.name.find(".experts.") != std::string::npos)
                total += weight_bytes({t.format, nullptr, nullptr, element_count(t.shape) / cols, cols});
        }
        CHECK(total == experts * bytes);
    }
}

TEST_CASE("a config that is wrong, or of another architecture, is refused by name") {
    const struct {
        const char *fixture, *pointer, *value, *words;
    } cases[] = {
        {"kimi_k3", "/model_type", R"("kimi_k31")", "dsa_config is missing"},
        {"kimi_k31", "/model_type", R"("kimi_k3")", "dsa_config belongs to"},
        {"kimi_k31", "/text_config/dsa_config/dsa_layers", "[1, 2]", "dsa_layers must equal"},
        {"kimi_k31", "/text_config/dsa_config/index_rope_dim", "8", "index_rope_dim is 8"},
        {"kimi_k31", "/text_config/dsa_config/index_topk_freq", "2", "index_topk_freq is 2"},
        {"kimi_k31", "/text_config/dsa_config/index_k_norm_type", "null", "index_k_norm_type is missing"},
        {"kimi_k31", "/text_config/q_lora_rank", "null", "q_lora_rank is missing"},
        {"kimi_k3", "/text_config/hidden_size", "0", "hidden_size is 0"},
        {"kimi_k3", "/text_config/hidden_size", "null", "hidden_size is missing"},
        {"kimi_k3", "/text_config/vocab_size", "1e99", "vocab_size"},
        {"kimi_k3", "/text_config/num_experts_per_token", "9999", "num_experts_per_token"},
        {"kimi_k3", "/text_config/num_expert_group", "2", "num_expert_group"},
        {"kimi_k3", "/text_config/mla_use_nope", "false", "mla_use_nope"},
        {"kimi_k3", "/text_config/linear_attn_config/kda_layers", "[0]", "kda_layers"},
        {"kimi_k3", "/text_config/linear_attn_config", "3", "linear_attn_config"},
        {"deepseek_v41", "/text_config/compress_ratios/1", "4", "may hold only 0, 1 and 2"},
        {"deepseek_v41", "/text_config/compress_ratios/3", "2", "must give layer 3 the ratio"},
        {"deepseek_v41", "/text_config/index_source_layer_ids", "[2]", "kv_source_layer_ids holds 1"},
        {"deepseek_v41", "/text_config/candidate_source_layer_id", "1", "must not lie below"},
        {"deepseek_v41", "/text_config/candidate_topk_blocks", "2", "must hold index_topk rows"},
        {"glm5_next", "/text_config/indexer_types", R"(["full", "shared", "full"])", "may hold only full"},
        {"glm5_next", "/text_config/qk_rope_head_dim", "8", "qk_rope_head_dim is 8"},
        {"glm5_next", "/text_config/linear_attn_config/gate_lower_bound", "null",
         "gate_lower_bound is missing"},
        {"glm5_next", "/text_config/index_kpool", "null", "index_kpool is missing"},
        {"glm5_next", "/text_config/index_kpool", "32", "power of two that divides"},
        {"glm5_next", "/text_config/mhc", "false", "mhc is false"},
        {"hy_v4", "/model_type", R"("hy_v4_flash")", "hy_v4_flash is not supported"},
        {"hy_v4", "/learnable_sink", "false", "learnable_sink is false"},
        {"hy_v4", "/gating_type", R"("headwise")", "gating_type must be"},
        {"qwen4_exp", "/text_config/output_gate_type", R"("silu")", "output_gate_type must be"},
        {"qwen4_exp", "/text_config/linear_value_head_dim", "24", "linear_value_head_dim must equal"},
        {"qwen4_exp", "/text_config/indexer_kv_heads", "2", "indexer_kv_heads is 2"},
        {"qwen4_exp", "/text_config/indexer_compress_ratio", "3", "power of two that divides"},
        {"qwen4_exp", "/text_config/attention_bias", "true", "attention_bias"},
        {"qwen4_exp", "/text_config/rope_parameters/rope_type", R"("yarn")", "rope_type must be default"},
        {"qwen4_exp", "/text_config/ple_layer_ids", "[0]", "ple_layer_ids is 0"},
        {"glm5", "/index_head_dim", "2", "index_head_dim"},
        {"glm5", "/indexer_types", R"(["full"])", "indexer_types"},
        {"glm5", "/quantization_config/weight_block_size", "[32, 32]", "weight_block_size"},
        {"deepseek_v32", "/n_group", "5", "n_group"},
        {"deepseek_v4", "/qk_rope_head_dim", "4096", "qk_rope_head_dim"},
        {"deepseek_v4", "/compress_ratios/1", "8", "compress_ratios"},
        {"llama", "/attention_bias", "true", "attention_bias"},
        {"llama", "/num_key_value_heads", "-2", "num_key_value_heads"},
        {"llama", "/head_dim", "7", "head_dim"},
        {"qwen3", "/rope_parameters", R"({"rope_type": "longrope"})", "longrope"},
        {"qwen3", "/layer_types", R"(["sliding_attention"])", "layer_types"},
        {"qwen3", "/is_causal", "false", "is_causal"},
        {"deepseek_v32", "/rope_scaling/attention_factor", "2", "attention_factor"},
        {"deepseek_v4", "/mlp_layer_types", R"(["moe", "hash_moe"])", "mlp_layer_types"},
        {"deepseek_v4", "/compress_rate_csa", "8", "compress_rate_csa"},
    };
    for (const auto& c : cases) {
        Json json;
        REQUIRE_OK(read_json(fixture(c.fixture) + "/config.json", &json));
        json[Json::json_pointer(c.pointer)] = Json::parse(c.value);
        Binder binder;
        CHECK_FAILS(list_tensors(json, binder), c.words);
    }
}

// The fixtures are too narrow to reach every tuned kernel. Rounding can swap a near-tied expert, so the
// worst position has a looser bound than the median. A GPU that multiplies prompts in FP8 may instead be as
// far off as the vendor's own rounding is.
static void compare_at_real_widths(const char* name, const char* patch, int64_t experts) {
    const TempFolder folder;
    Json manifest;
    REQUIRE(find_manifest(name, &manifest));
    manifest["config"].merge_patch(Json::parse(patch));
    REQUIRE_OK(write_file(folder.path + "/config.json", dump_json(manifest["config"])));
    const Synthetic model(folder.path, {.layers = 2, .experts = experts});
    const Tokens tokens = random_tokens(1, 512);
    const Logits want = Runner(model.path, {.exact = true}).logits(tokens, 512);
    for (const MachineSettings& machine : every_machine()) {
        if (machine.cpu_kernels == "portable" && cpu_kernel_names().size() > 1)
            continue;  // would take minutes
        Runner runner(model.path, {}, machine);
        const Device& first = runner.machine.devices.front();
        const Logits vendors = first.backend == Backend::cuda ? logits_as_vendor(model.path, tokens) : want;
        for (const auto& [step, length] : {std::pair(1, 12), std::pair(37, 74), std::pair(512, 512)}) {
            const Logits& allowed = step > kShortSpanRows ? vendors : want;
            const Doubles theirs = errors({allowed.begin(), allowed.begin() + length}, want);
            const Doubles off = errors(runner.logits(std::span(tokens).first(length), step), want);
            MESSAGE(std::string(name), " on ", first.description, ", step ", step, ": median ",
                    off[length / 2], ", worst ", off.back(), "; allowed for FP8: ", theirs[length / 2], ", ",
                    theirs.back());
            CHECK(off[length / 2] < std::max(2e-2, theirs[length / 2]));
            CHECK(off.back() < std::max(0.3, theirs.back()));
        }
        CHECK((runner.engine.runtime.experts.counts.pairs[int(first.backend)] > 0 &&
               runner.engine.runtime.experts.counts.fallbacks == 0));
    }
}

TEST_CASE("at real widths, default arithmetic follows --exact" * doctest::test_suite("wide")) {
    compare_at_real_widths("kimi-k3", R"({"text_config": {"vocab_size": 1024, "intermediate_size": 6144,
        "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2]}}})",
                           20);
    compare_at_real_widths("glm-5.3", R"({"vocab_size": 1024, "first_k_dense_replace": 1})", 10);
    compare_at_real_widths(
        "deepseek-v4-flash",
        R"({"vocab_size": 1024, "num_hidden_layers": 2, "num_hash_layers": 1, "compress_ratios": [4, 128]})",
        8);
    compare_at_real_widths("qwen3.8-flash-next-fp8",
                           R"({"text_config": {"vocab_size": 1024, "eos_token_id": 7,
        "full_attention_interval": 2, "indexer_budget": 256}})",
                           20);
    compare_at_real_widths("glm-5.3-flash",
                           R"({"text_config": {"vocab_size": 1024, "first_k_dense_replace": 1,
        "linear_attn_config": {"kda_layers": [0]}}})",
                           10);
    compare_at_real_widths("hy4-preview-fp8", R"({"vocab_size": 1024, "intermediate_size": 6144})", 10);
    compare_at_real_widths("deepseek-v4.1-flash",
                           R"({"text_config": {"vocab_size": 1024, "num_hidden_layers": 2,
        "compress_ratios": [2, 1], "kv_source_layer_ids": [0, 1], "index_source_layer_ids": [0, 1],
        "candidate_source_layer_id": 1, "engram_layer_ids": [1], "engram_num_embeddings": [384006168]}})",
                           8);
}

}  // namespace spillway
