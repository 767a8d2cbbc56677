// Whole models against the oracles' logits, and their configs.
#include <nlohmann/json.hpp>

#include "models/manifest.h"
#include "runner.h"

namespace spillway {

TEST_CASE("every family matches its oracle, on every backend and at any step") {
    for (const std::string name :
         {"kimi_k3", "kimi_k3-plain", "kimi_k3-defaults", "llama", "llama-linear", "qwen3", "qwen3-yarn",
          "qwen3_moe", "granitemoe", "glm5", "deepseek_v32", "glm4_moe_lite", "deepseek_v4"}) {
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
        {kStarterModel, 0, 0}};
    for (const auto& [name, experts, bytes] : known) {
        Json manifest;
        REQUIRE(find_manifest(name, &manifest));
        Binder binder;
        REQUIRE_OK(list_tensors(manifest["config"], binder));
        int64_t total = 0;
        for (const ListedTensor& t : binder.listing)
            if (t.name.find(".experts.") != std::string::npos)
                total += weight_bytes({t.format, nullptr, nullptr, t.shape.dims[0], t.shape.dims[1]});
        CHECK(total == experts * bytes);
    }
}

TEST_CASE("a config that is wrong, or of another architecture, is refused by name") {
    const struct {
        const char *fixture, *pointer, *value, *words;
    } cases[] = {
        {"kimi_k3", "/model_type", R"("kimi_k31")", "kimi_k31 is not supported"},
        {"kimi_k3", "/text_config/hidden_size", "0", "hidden_size is 0"},
        {"kimi_k3", "/text_config/hidden_size", "null", "hidden_size is missing"},
        {"kimi_k3", "/text_config/vocab_size", "1e99", "vocab_size"},
        {"kimi_k3", "/text_config/num_experts_per_token", "9999", "num_experts_per_token"},
        {"kimi_k3", "/text_config/num_expert_group", "2", "num_expert_group"},
        {"kimi_k3", "/text_config/mla_use_nope", "false", "mla_use_nope"},
        {"kimi_k3", "/text_config/linear_attn_config/kda_layers", "[0]", "kda_layers"},
        {"kimi_k3", "/text_config/linear_attn_config", "3", "linear_attn_config"},
        {"deepseek_v4", "/model_type", R"("deepseek_v41")", "deepseek_v41 is not supported"},
        {"glm5", "/model_type", R"("glm5_next")", "glm5_next is not supported"},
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
// worst position has a looser bound than the median.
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
        for (const auto& [step, length] : {std::pair(1, 12), std::pair(37, 74), std::pair(512, 512)}) {
            const Doubles off = errors(runner.logits(std::span(tokens).first(length), step), want);
            MESSAGE(std::string(name), " on ", first.description, ", step ", step, ": median ",
                    off[length / 2], ", worst ", off.back());
            CHECK(off[length / 2] < 2e-2);
            CHECK(off.back() < 0.3);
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
}

}  // namespace spillway
