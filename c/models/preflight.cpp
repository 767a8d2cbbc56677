#include "models/preflight.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "store/gguf_files.h"

namespace spillway {

static Status refuse_scheme(const std::string& source, const std::string& scheme) {
    return fail(
        "%s: the quantisation %.100s is not supported; take a checkpoint in BF16, FP8, MXFP8, MXFP4 or "
        "NVFP4, or a GGUF file",
        source.c_str(), scheme.c_str());
}

namespace {

struct Scheme {
    std::string unknown;               // the scheme's name, if it is not supported
    const Packing* experts = nullptr;  // null if the family knows how its experts are stored
};

}  // namespace

static Scheme scheme_of(const Json& quantization) {
    if (!quantization.is_object() || quantization.empty()) return {};
    const auto word = [](const Json& object, const char* key) {
        const bool is_given = object.is_object() && object.contains(key) && object[key].is_string();
        return is_given ? object[key].get<std::string>() : "";
    };
    const std::string method = word(quantization, "quant_method");
    std::string variant = word(quantization, "format") + word(quantization, "quant_algo");
    if (variant.empty()) variant = word(quantization.value("quantization", Json()), "quant_algo");
    const bool is_modelopt = method.empty() || method.starts_with("modelopt");
    if (word(quantization, "moe_quant_algo") == "NVFP4" || (is_modelopt && variant == "NVFP4"))
        return {"", &kNvfp4};
    if (method == "fp8")
        return {"", quantization.value("weight_block_size", Json()).is_null() ? &kRowFp8 : nullptr};
    if (is_modelopt && variant == "MXFP8") return {};
    if (is_modelopt && (variant == "FP8" || variant == "FP8_PER_CHANNEL_PER_TOKEN")) return {"", &kRowFp8};
    if (method == "compressed-tensors") {
        if (variant == "mxfp4-pack-quantized") return {};
        if (variant == "nvfp4-pack-quantized") return {"", &kPackedNvfp4};
        if (variant == "float-quantized") return {"", &kRowFp8};
    }
    if (!method.empty()) return {variant.empty() ? method : method + " (" + variant + ")"};
    if (!variant.empty()) return {variant};
    return {quantization.contains("group_size") && quantization.contains("bits") ? "MLX"
                                                                                 : dump_json(quantization)};
}

static Scheme scheme_of(const ModelConfig& config) {
    const Json& top = *config.json;
    for (const Json* object : {&top, top.contains(kTextSection) ? &top[kTextSection] : &top}) {
        for (const char* key : {"quantization_config", "quantization"}) {
            Scheme scheme = object->contains(key) ? scheme_of((*object)[key]) : Scheme{};
            if (!scheme.unknown.empty() || scheme.experts) return scheme;
        }
    }
    return {};
}

const Packing* listed_expert_packing(const ModelConfig& config) { return scheme_of(config).experts; }

Status check_quantization(const ModelConfig& config) {
    const std::string unknown = scheme_of(config).unknown;
    return unknown.empty() ? Status{} : refuse_scheme(config.source, unknown);
}

// For checkpoints whose config does not say.
static Status check_tensor_names(const std::string& index, const Shard& names) {
    constexpr std::pair<std::string_view, const char*> kEndings[] = {{".qweight", "GPTQ or AWQ"},
                                                                     {".pre_quant_scale", "AWQ"},
                                                                     {".weight.absmax", "bitsandbytes"},
                                                                     {".SCB", "bitsandbytes"},
                                                                     {".biases", "MLX"},
                                                                     {".trellis", "EXL3"},
                                                                     {".q_groups", "EXL2"},
                                                                     {".W_q", "HQQ"}};
    for (const StoredTensor& tensor : names.tensors)
        for (const auto& [ending, scheme] : kEndings)
            if (tensor.name.ends_with(ending)) return refuse_scheme(index, scheme);
    return {};
}

// An index gives no dtype or shape, so all that binding can tell is which tensors are missing.
static Status check_index(const ModelConfig& config, const std::string& folder,
                          const std::vector<std::string>& shards) {
    const std::string index = folder + "/" + kIndexFile;
    Checkpoint checkpoint = {folder};
    Shard& names = checkpoint.shards.emplace_back();
    std::string absent, last_file;
    const auto take = [&](std::string_view name, std::string_view file) {
        names.tensors.push_back({std::string(name), ""});
        if (file != last_file && std::ranges::count(shards, file) == 0) absent = file;
        last_file = file;
    };
    TRY(read_tensor_index(folder, take));
    if (!absent.empty())
        return fail("%s names %.200s, which the repository lacks", index.c_str(), absent.c_str());
    TRY(check_tensor_names(index, names));
    for (const StoredTensor& tensor : names.tensors) checkpoint.by_name[tensor.name] = {&names, &tensor};
    Binder binder = {&checkpoint};
    StateLayout state;
    Network network;
    std::ignore = bind_network(config, binder, state, &network);
    binder.problem = {};
    return binder_status(binder);
}

Status preflight(const std::string& folder, const std::vector<std::string>& shards) {
    ModelConfig config;
    TRY(config_open(folder, &config));
    Model shapes;
    if (is_gguf(folder)) return model_open(config, folder, {}, &shapes);
    TRY(model_open(config, "", {}, &shapes));
    if (path_exists(folder + "/" + kIndexFile) && std::ranges::count(shards, kSingleFile) == 0)
        return check_index(config, folder, shards);
    if (std::ranges::any_of(shards, [](const std::string& name) { return name.starts_with("model"); }))
        return {};
    return fail("it has neither %s nor files named model*.safetensors", kIndexFile);
}

}  // namespace spillway
