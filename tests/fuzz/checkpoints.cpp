// The files of a checkpoint.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <filesystem>

#include "base/unicode.h"
#include "fuzz/target.h"
#include "plan/plan.h"
#include "text/chat.h"
#include "text/synthetic.h"

namespace spillway::fuzz {

using Seeds = std::vector<std::string>;

static std::string contents(const std::string& path) {
    std::string data;
    must(read_file(path, &data));
    return data;
}

// ---- An index, and two shards. One that starts with a brace is a header, and gets its length and some data.

static Seeds shard_seeds(const std::string&) {
    const std::string first = R"({"__metadata__":{"format":"pt"},)"
                              R"("w":{"dtype":"BF16","shape":[4,8],"data_offsets":[0,64]},)"
                              R"("s":{"dtype":"F32","shape":[],"data_offsets":[64,68]}})",
                      second = R"({"p":{"dtype":"F4","shape":[2,2,4],"data_offsets":[8,16]},)"
                               R"("e":{"dtype":"I64","shape":[0,3],"data_offsets":[0,0]}})",
                      index = R"({"metadata":{"total_size":76},)"
                              R"("weight_map":{"w":"model.safetensors","s":"model.safetensors","p":"b"}})";
    return {index + kBetween + first + kBetween + second, kBetween + first,
            kBetween + std::string("\2\0\0\0\0\0\0\0{}", 10)};
}

static Status run_shards(const std::string& folder, std::string_view input) {
    for (const char* name : {kIndexFile, "model.safetensors", "b"}) {
        std::string data(take_part(&input));
        if (const uint64_t bytes = data.size(); name != kIndexFile && data.starts_with('{'))
            data.insert(0, reinterpret_cast<const char*>(&bytes), sizeof bytes).append(256, '\1');
        std::filesystem::remove(folder + '/' + name);
        if (!data.empty()) must(write_file(folder + '/' + name, data));
    }
    Checkpoint checkpoint;
    TRY(checkpoint_open(folder, &checkpoint));
    for (const auto& [name, found] : checkpoint.by_name) {
        const StoredTensor& tensor = *found.tensor;
        const int64_t bytes = tensor.end_bytes - tensor.begin_bytes, elements = element_count(tensor.shape);
        assert(tensor.begin_bytes >= 8 && bytes >= 0 && tensor.end_bytes <= found.shard->file_bytes);
        assert(elements <= 2 * bytes && bytes <= 8 * elements);
    }
    return checkpoint_check(checkpoint);
}

const Target kShards = {"shards", shard_seeds, run_shards};

// ---- A config, taken as far as its plan, for which the forward pass is recorded.

static Seeds config_seeds(const std::string&) {
    Seeds seeds = {contents("tests/fixtures/drafts/dspark.json")};
    for (const std::string& name : list_folder("tests/fixtures"))
        if (const std::string path = "tests/fixtures/" + name + "/config.json"; path_exists(path))
            seeds.push_back(contents(path));
    std::ranges::sort(seeds);
    return seeds;
}

static Status run_config(const std::string&, std::string_view input) {
    Json json;
    TRY(parse_json(input, "config.json", &json));
    ModelConfig config;
    TRY(config_from(json, "config.json", &config));
    const PlanSettings settings = {.ram_bytes = int64_t(1) << 36, .drafts = 2};
    Model model;
    TRY(model_open(config, "", state_for(settings), &model));
    assert(model.network.vocab > 0 && model.network.layers > 0 && model.weight_bytes > 0);
    Machine machine;
    must(machine_open({.threads = 1}, {}, &machine));
    Plan plan;
    TRY(make_plan(model, machine, settings, &plan));
    assert(plan_total(plan).ram > 0);
    return {};
}

const Target kConfig = {"config", config_seeds, run_config};

// ---- A model's type, the name of one of its tokenizer's files, that file, and a text.

constexpr const char* kModelTypes[] = {"kimi_k3", "llama", "glm_moe_dsa"};

static Seeds tokenizer_seeds(const std::string& folder) {
    const std::string text = kBetween + std::string("It's a b  z 1234\r\n e\u0301 汉字🌊 <|im_end|>");
    Seeds seeds;
    for (const std::string type : kModelTypes) {
        const std::string model = (folder + '/').append(type);
        must(make_folders(model));
        must(write_synthetic_tokenizer(model, type, type == "kimi_k3" ? 520 : 300));
        for (const std::string& name : list_folder(model))
            seeds.push_back(strf("%s\f%s\f%s%s", type.c_str(), name.c_str(),
                                 contents((model + '/').append(name)).c_str(), text.c_str()));
    }
    seeds.push_back(
        R"(llama)"
        "\ftokenizer.json\f"
        R"({"added_tokens":[{"id":7,"content":"<|im_start|>"},{"id":8,"content":"<|im_end|>"}],)"
        R"("normalizer":{"type":"Sequence","normalizers":[]},"pre_tokenizer":{"type":"Sequence","pretokenizers":[)"
        R"({"type":"Digits","individual_digits":true},{"type":"Split","behavior":"Isolated","invert":false,)"
        R"("pattern":{"Regex":" ?\\p{L}+|\\s+(?!\\S)|\\s+"}},{"type":"ByteLevel","use_regex":false}]},)"
        R"("model":{"type":"BPE","ignore_merges":true,"vocab":{"a":0,"Ġ":1,"aa":2,"Ġaa":3,"1":4,"Ċ":5,"u":6,)"
        R"("s":9,"e":10,"r":11,"i":12,"t":13,"n":14},"merges":[["a","a"],"Ġ aa"]}})"
        "\faaaaa  aa 11");
    std::ranges::sort(seeds);
    return seeds;
}

static Status load_and_encode(const std::string& model, std::string_view type, std::string_view text) {
    Tokenizer tokenizer;
    TRY(tokenizer_load(model, &tokenizer));
    std::vector<int32_t> ids;
    TRY(encode(tokenizer, text, &ids));
    std::string decoded;
    for (const int32_t id : ids) {
        assert(!is_control(tokenizer, id));
        decoded += token_bytes(tokenizer, id);
    }
    assert(decoded == text || decoded == to_nfc(text));
    ChatFormat format;
    return chat_format_load(model, type, tokenizer, &format);
}

static Status run_tokenizer(const std::string& folder, std::string_view input) {
    const std::string type(take_part(&input)), name(take_part(&input)), model = folder + '/' + type;
    if (std::ranges::count(kModelTypes, type) == 0 || std::ranges::count(list_folder(model), name) == 0)
        return fail("no such file");
    const std::string path = model + '/' + name, whole = contents(path);
    must(write_file(path, take_part(&input)));
    Status status = load_and_encode(model, type, input);
    must(write_file(path, whole));
    return status;
}

const Target kTokenizer = {"tokenizer", tokenizer_seeds, run_tokenizer};

}  // namespace spillway::fuzz
