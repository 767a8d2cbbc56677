// Whole models against the oracles' logits, and their configs.
#include <nlohmann/json.hpp>

#include "models/manifest.h"
#include "runner.h"

namespace spillway {

static Logits oracle_logits(const std::string& name, size_t rows) {
    std::string file;
    REQUIRE_OK(read_file(fixture(name) + "/logits.npy", &file));
    const size_t start = 10 + uint8_t(file[8]), cols = (file.size() - start) / sizeof(float) / rows;
    std::vector<float> values(rows * cols);
    memcpy(values.data(), file.data() + start, values.size() * sizeof(float));
    Logits logits;
    while (logits.size() < rows)
        logits.emplace_back(values.data() + logits.size() * cols, values.data() + (logits.size() + 1) * cols);
    return logits;
}

TEST_CASE("every family matches its oracle, on every backend and at any step") {
    for (const std::string name :
         {"kimi_k3", "kimi_k3-plain", "kimi_k3-defaults", "llama", "qwen3", "qwen3_moe", "granitemoe"}) {
        const Synthetic model(fixture(name));
        Json json;
        REQUIRE_OK(read_json(fixture(name) + "/tokens.json", &json));
        const auto tokens = json.get<Tokens>();
        const Logits want = oracle_logits(name, tokens.size());
        for (const MachineSettings& machine : every_machine()) {
            Runner exact(model.path, {.exact = true}, machine), rounded(model.path, {}, machine);
            const Device& first = exact.machine.devices.front();
            for (const size_t step : {tokens.size(), size_t(37), size_t(1)}) {
                INFO(name, " on ", first.description, " at step ", step);
                CHECK(errors(exact.logits(tokens, step), want).back() < 2e-4);
            }
            CHECK(errors(rounded.logits(tokens, 37), want)[tokens.size() / 2] < 5e-2);
            CHECK((exact.engine.chain.counts.pairs[int(first.backend)] > 0 &&
                   exact.engine.chain.counts.fallbacks == 0));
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

TEST_CASE("the Kimi K3 manifest lists the published text tensors") {
    Json manifest;
    REQUIRE(find_manifest("Kimi_K3", &manifest));
    Binder binder;
    REQUIRE_OK(list_tensors(manifest["config"], binder));
    int64_t expert_bytes = 0;
    for (const ListedTensor& t : binder.listing)
        if (t.format == Format::mxfp4)
            expert_bytes += element_count(packed_shape(t.shape)) + element_count(scale_shape(t.shape));
    CHECK(expert_bytes == int64_t(92) * 896 * 17'547'264);
    CHECK(find_manifest(kStarterModel, &manifest));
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
        {"llama", "/attention_bias", "true", "attention_bias"},
        {"llama", "/num_key_value_heads", "-2", "num_key_value_heads"},
        {"llama", "/head_dim", "7", "head_dim"},
        {"qwen3", "/rope_parameters", R"({"rope_type": "yarn"})", "yarn"},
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
TEST_CASE("at Kimi K3's real widths, default arithmetic follows --exact" * doctest::test_suite("wide")) {
    const TempFolder folder;
    Json manifest;
    REQUIRE(find_manifest("kimi-k3", &manifest));
    manifest["config"]["text_config"].merge_patch(
        {{"vocab_size", 1024}, {"linear_attn_config", {{"kda_layers", {1}}, {"full_attn_layers", {2}}}}});
    REQUIRE_OK(write_file(folder.path + "/config.json", dump_json(manifest["config"])));
    const Synthetic model(folder.path, {.layers = 2, .experts = 24});
    const Tokens tokens = random_tokens(1, 512);
    const Logits want = Runner(model.path, {.exact = true}).logits(tokens, 512);
    for (const MachineSettings& machine : every_machine()) {
        Runner runner(model.path, {}, machine);
        const Device& first = runner.machine.devices.front();
        for (const auto& [step, length] : {std::pair(1, 12), std::pair(37, 74), std::pair(512, 512)}) {
            const Doubles off = errors(runner.logits(std::span(tokens).first(length), step), want);
            MESSAGE(first.description, ", step ", step, ": median ", off[length / 2], ", worst ", off.back());
            CHECK(off[length / 2] < 2e-2);
            CHECK(off.back() < 0.3);
        }
        CHECK((runner.engine.chain.counts.pairs[int(first.backend)] > 0 &&
               runner.engine.chain.counts.fallbacks == 0));
    }
}

}  // namespace spillway
