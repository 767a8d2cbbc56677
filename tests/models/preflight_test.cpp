// What can be told of a checkpoint before its shards are there.
#include "models/preflight.h"

#include <nlohmann/json.hpp>

#include "engine/streamed.h"

namespace spillway {

static std::vector<std::string> shards_of(const Synthetic& model) {
    std::vector<std::string> names = list_folder(model.path);
    std::erase_if(names, [](const std::string& name) { return !name.ends_with(".safetensors"); });
    return names;
}

static void edit(const std::string& path, const std::function<void(Json&)>& change) {
    Json json;
    REQUIRE_OK(read_json(path, &json));
    change(json);
    REQUIRE_OK(write_file(path, dump_json(json)));
}

TEST_CASE("a config and an index tell whether the shards will bind") {
    for (const char* name :
         {"kimi_k3", "glm5", "deepseek_v4", "llama", "granitemoe", "deepseek_v41", "hy_v4", "qwen4_exp"}) {
        INFO(std::string(name));
        const Synthetic model(fixture(name));
        const std::string index = model.path + "/" + kIndexFile;
        std::vector<std::string> shards = shards_of(model);
        REQUIRE_OK(preflight(model.path, shards));
        CHECK_FAILS(preflight(model.path, {shards[0]}), "which the repository lacks");
        edit(index, [](Json& json) {
            Json& map = json["weight_map"];
            const auto is_wanted = [](const auto& item) {
                return item.key().find("layers.1.") != std::string::npos;
            };
            const Json before = map;
            for (const auto& item : before.items())
                if (is_wanted(item)) map.erase(item.key());
        });
        CHECK_FAILS(preflight(model.path, shards), "(in layers 1)");
        edit(index, [&](Json& json) { json["weight_map"]["layers.1.q.qweight"] = shards[0]; });
        CHECK_FAILS(preflight(model.path, shards), "GPTQ or AWQ");
    }
}

TEST_CASE("a config that announces NVFP4 or FP8 without blocks is planned at its size, and runs") {
    const std::tuple<const char*, const char*, Format> schemes[] = {
        {"config.json", R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})", Format::nvfp4},
        {"config.json", R"({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"})",
         Format::nvfp4},
        {"config.json", R"({"quant_method": "compressed-tensors", "format": "float-quantized"})",
         Format::fp8},
        {"hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})", Format::nvfp4}};
    for (const auto& [file, scheme, format] : schemes) {
        const TempFolder shape;
        Json json;
        REQUIRE_OK(read_json(fixture("glm4_moe_lite/config.json"), &json));
        json["moe_intermediate_size"] = 32;
        if (std::string(file) == "config.json") json["quantization_config"] = Json::parse(scheme);
        REQUIRE_OK(write_file(shape.path + "/" + file, scheme));
        REQUIRE_OK(write_file(shape.path + "/config.json", dump_json(json)));
        const Synthetic model(shape.path);
        REQUIRE_OK(preflight(model.path, shards_of(model)));
        ModelConfig config;
        Model planned;
        REQUIRE_OK(config_open(shape.path, &config));
        REQUIRE_OK(model_open(config, "", {}, &planned));
        Runner exact(model.path, {.exact = true}), rounded(model.path);
        CHECK(exact.model.weight_bytes == planned.weight_bytes);
        const ExpertGroup& routed =
            *std::ranges::find(exact.engine.plan.profile.groups, true, &ExpertGroup::is_routed);
        CHECK(routed.experts[0].down.format == format);
        const Tokens tokens = random_tokens(1, 20);
        const Logits mapped = exact.logits(tokens, 7);
        CHECK(errors(rounded.logits(tokens, 7), mapped)[10] < 5e-2);
        stream(exact, 0);
        CHECK((exact.logits(tokens, 7) == mapped));
    }
}

TEST_CASE("an unknown quantisation is refused by name, unless the shards turn out not to have it") {
    const std::pair<const char*, const char*> schemes[] = {
        {R"({"quant_method": "awq", "bits": 4})", "awq"},
        {R"({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"})", "modelopt (W4A8_AWQ)"},
        {R"({"quant_method": "compressed-tensors", "format": "pack-quantized"})", "(pack-quantized)"},
        {R"({"group_size": 64, "bits": 4})", "MLX"}};
    const Synthetic model(fixture("glm5"));
    ModelConfig config;
    for (const auto& scheme : schemes) {
        edit(model.path + "/config.json",
             [&](Json& json) { json["quantization_config"] = Json::parse(scheme.first); });
        CHECK_FAILS(preflight(model.path, shards_of(model)), scheme.second);
    }
    REQUIRE_OK(config_open(model.path, &config));
    Model opened, broken;
    REQUIRE_OK(model_open(config, model.path, {}, &opened));
    (*config.json)["hidden_size"] = 2 * (*config.json)["hidden_size"].get<int64_t>();
    CHECK_FAILS(model_open(config, model.path, {}, &broken), "MLX");
}

}  // namespace spillway
