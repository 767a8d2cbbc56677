// Folders that fine-tuning, or transformers, has saved again.
#include <nlohmann/json.hpp>

#include <functional>

#include "app/generation_config.h"
#include "runner.h"

namespace spillway {

static void patch_config(const std::string& folder, const char* patch) {
    Json config;
    REQUIRE_OK(read_json(folder + "/config.json", &config));
    config.merge_patch(Json::parse(patch));
    REQUIRE_OK(write_file(folder + "/config.json", dump_json(config)));
}

// A tensor for which `rename` gives no name is left out.
static void rename_tensors(const std::string& folder,
                           const std::function<std::string(const std::string&)>& rename) {
    std::filesystem::remove(folder + "/" + kIndexFile);
    for (const std::string& name : list_folder(folder)) {
        if (!name.ends_with(".safetensors")) continue;
        const std::string path = std::filesystem::path(folder) / name;
        std::string file, data;
        REQUIRE_OK(read_file(path, &file));
        uint64_t header_bytes = 0;
        memcpy(&header_bytes, file.data(), sizeof header_bytes);
        const Json before = Json::parse(file.substr(8, header_bytes));
        Json after = Json::object();
        for (const auto& [key, entry] : before.items()) {
            if (key == "__metadata__" || rename(key).empty()) continue;
            const size_t begin = entry["data_offsets"][0], end = entry["data_offsets"][1];
            after[rename(key)] = entry;
            after[rename(key)]["data_offsets"] = {data.size(), data.size() + end - begin};
            data += file.substr(8 + header_bytes + begin, end - begin);
        }
        std::string header = dump_json(after);
        header.resize(header_bytes = (header.size() + 63) / 64 * 64 + 56, ' ');
        REQUIRE_OK(write_file(
            path, std::string(reinterpret_cast<char*>(&header_bytes), 8).append(header).append(data)));
    }
}

static Logits logits_of(const std::string& folder) {
    return Runner(folder, {.exact = true}).logits(random_tokens(1, 20), 20);
}

TEST_CASE("a stored head is used, though the config says that it is tied") {
    for (const char* name : {"qwen3_moe", "glm5", "deepseek_v4"}) {
        const TempFolder shape;
        std::filesystem::copy(fixture(name) + "/config.json", shape.path);
        patch_config(shape.path, R"({"tie_word_embeddings": false})");
        const Synthetic model(shape.path);
        const Logits own = logits_of(model.path);
        patch_config(model.path, R"({"tie_word_embeddings": true})");
        CHECK(logits_of(model.path) == own);
        rename_tensors(model.path, [](const std::string& n) { return n.ends_with("head.weight") ? "" : n; });
        CHECK(logits_of(model.path) != own);
    }
}

TEST_CASE("a tied matrix may be stored under the head's name") {
    const Synthetic model(fixture("qwen3"));
    const Logits want = logits_of(model.path);
    rename_tensors(model.path, [](const std::string& n) {
        return n == "model.embed_tokens.weight" ? "lm_head.weight" : n;
    });
    CHECK(logits_of(model.path) == want);
}

TEST_CASE("V4 gives the same logits with the config and the names that transformers saves") {
    const Synthetic model(fixture("deepseek_v4"));
    const Logits want = logits_of(model.path);
    std::filesystem::copy(fixture("deepseek_v4") + "/resaved.json", model.path + "/config.json",
                          std::filesystem::copy_options::overwrite_existing);
    CHECK(logits_of(model.path) == want);
    rename_tensors(model.path, [](std::string name) -> std::string {
        if (name == "head.weight") return name;
        for (const auto& [from, to] :
             {std::pair("embed.", "embed_tokens."), {"hc_head_", "hc_head.hc_"}, {".kv_norm.", ".norm."}})
            if (name.find(from) != name.npos) name.replace(name.find(from), strlen(from), to);
        return "model." + name;
    });
    CHECK(logits_of(model.path) == want);
}

TEST_CASE("YaRN lengthens the context, and dynamic scaling changes nothing within it") {
    const Synthetic model(fixture("qwen3"));
    const Logits want = logits_of(model.path);
    patch_config(model.path, R"({"rope_scaling": {"type": "dynamic", "factor": 4}})");
    CHECK(logits_of(model.path) == want);
    patch_config(model.path, R"({"rope_scaling": {"type": "yarn"}})");
    Model longer, unclear;
    REQUIRE_OK(open_model(model.path, &longer));
    CHECK(longer.network.max_context == 4 * 4096);
    patch_config(model.path, R"({"rope_theta": null, "rope_parameters": {"rope_theta": 1e6}})");
    CHECK_FAILS(open_model(model.path, &unclear), "rope_scaling hides rope_parameters");
}

TEST_CASE("an adapter beside the weights is refused by name") {
    const Synthetic folder(fixture("qwen3"));
    for (const char* name : {"/adapter_config.json", "/adapter_model.safetensors"})
        REQUIRE_OK(write_file(folder.path + name, "{}"));
    Model model;
    CHECK_FAILS(open_model(folder.path, &model), "adapter_config.json");
}

TEST_CASE("generation_config.json is honoured or refused by name") {
    const TempFolder folder;
    Sampling sampling;
    int64_t most = 0;
    const auto read = [&](const char* name, const char* json) {
        REQUIRE_OK(write_file(folder.path + name, json));
        sampling = {.temperature = 0.6};
        return read_generation_config(folder.path, &sampling, &most);
    };
    REQUIRE_OK(read("/config.json",
                    R"({"do_sample": false, "top_k": 50, "num_beams": 1, "repetition_penalty": 1.2})"));
    CHECK((sampling.temperature == 0.6 && sampling.top_k == 0 && sampling.repetition_penalty == 1.2 &&
           most == INT64_MAX));
    const char* file = "/generation_config.json";
    REQUIRE_OK(
        read(file, R"({"do_sample": false, "typical_p": 0.5, "repetition_penalty": 1.1, "max_new_tokens": 9,
        "suppress_tokens": [5], "bad_words_ids": [[6], [7]], "eos_token_id": 7, "stop_strings": []})"));
    CHECK((sampling.temperature == 0 && sampling.repetition_penalty == 1.1 && most == 9));
    REQUIRE(sampling.bias.size() == 2);
    CHECK((sampling.bias[0].id == 5 && sampling.bias[1].id == 6 && sampling.bias[1].bias < -1000));
    CHECK_FAILS(read(file, R"({"do_sample": true, "typical_p": 0.5})"), "typical_p is 0.5");
    CHECK_FAILS(read(file, R"({"no_repeat_ngram_size": 3})"), "no_repeat_ngram_size is 3");
    CHECK_FAILS(read(file, R"({"bad_words_ids": [[1, 2]]})"), "bad_words_ids");
}

}  // namespace spillway
