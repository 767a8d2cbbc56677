#include "models/model.h"

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "models/gguf_config.h"
#include "models/preflight.h"
#include "store/gguf_files.h"

namespace spillway {

Status config_from(const Json& json, const std::string& source, ModelConfig* config) {
    Status status;
    config->json = {new Json(json), [](Json* p) { delete p; }};
    config->source = source;
    config->model_type = text(fields_of(json, source, &status), "model_type");
    TRY(status);
    std::string supported;
    for (const Family* family : kFamilies) {
        for (const std::string_view type : family->model_types) {
            if (type == config->model_type) config->family = family;
            supported.append(supported.empty() ? "" : ", ").append(type);
        }
    }
    if (config->family) return {};
    return fail("%s: the architecture %.60s is not supported; these are: %s", source.c_str(),
                config->model_type.c_str(), supported.c_str());
}

Status config_open(const std::string& folder, ModelConfig* config) {
    Json json;
    if (is_gguf(folder)) {
        TRY(gguf_config(folder, &json));
        return config_from(json, folder, config);
    }
    TRY(read_json(folder + "/config.json", &json));
    const std::string modelopt = folder + "/hf_quant_config.json";  // older releases write only this
    if (json.is_object() && !json.contains("quantization_config") && path_exists(modelopt))
        TRY(read_json(modelopt, &json["quantization_config"]));
    return config_from(json, folder + "/config.json", config);
}

static Status listed_format(const ModelConfig& config, Format* format) {
    Status status;
    const Fields f = fields_of(*config.json, config.source, &status);
    const std::string dtype = text(f, has(f, "dtype") ? "dtype" : "torch_dtype", "bfloat16");
    expect(f, dtype == "bfloat16" || dtype == "float16" || dtype == "float32", "dtype",
           "must be bfloat16, float16 or float32");
    *format = dtype == "float32" ? Format::f32 : dtype == "float16" ? Format::f16 : Format::bf16;
    return status;
}

// What transformers would act on in any family.
static void refuse_general_settings(const Fields& f) {
    expect(f, boolean(f, "is_causal", true), "is_causal", "is false, which is not supported");
    expect(f, !has(f, "per_layer_config") || (*f.object)["per_layer_config"].empty(), "per_layer_config",
           "is not supported");
    const std::string weights = text(f, "transformers_weights", kIndexFile);
    expect(f, weights == kIndexFile || weights == "model.safetensors", "transformers_weights",
           "names other weights than model*.safetensors, which is not supported");
}

// transformers would apply it to the weights beside it.
static Status refuse_adapter(const std::string& folder) {
    const bool has_weights =
        path_exists(folder + "/adapter_model.safetensors") || path_exists(folder + "/adapter_model.bin");
    if (!has_weights || !path_exists(folder + "/adapter_config.json")) return {};
    return fail(
        "%s/adapter_config.json describes an adapter, which is not supported; merge it into the weights, or "
        "move it away if they hold it already",
        folder.c_str());
}

Status bind_network(const ModelConfig& config, Binder& binder, StateLayout& state, Network* network) {
    if (!binder.checkpoint) TRY(listed_format(config, &binder.format));
    binder.expert_packing = listed_expert_packing(config);
    Status status;
    const Fields top = fields_of(*config.json, config.source, &status);
    refuse_general_settings(top);
    if (is_gguf(binder)) binder.layers = integer(top, "num_hidden_layers", 1, kMaxLayers);
    config.family->bind(top, binder, state, network);
    TRY(status);
    return binder_status(binder);
}

Status model_open(const ModelConfig& config, const std::string& folder, const StateLayout& state,
                  Model* model, const WeightFormats& formats) {
    model->family = config.family;
    model->model_type = config.model_type;
    model->is_synthetic = config.json->contains("synthetic_seed");
    model->state = state;
    if (!folder.empty()) TRY(refuse_adapter(folder));
    TRY(folder.empty() ? check_quantization(config) : checkpoint_open(folder, &model->checkpoint));
    Binder binder = {folder.empty() ? nullptr : &model->checkpoint};
    binder.recoding = &(model->recoding = {formats});
    const Binder unused = binder;
    Status status = bind_network(config, binder, model->state, &model->network);
    if (!status.ok()) {
        // Shards that bind are taken whatever their config says: a copy in BF16 often keeps its source's.
        const Status quantization = check_quantization(config);
        if (!state.with_draft_head) return quantization.ok() ? status : quantization;
        model->draft_head = std::move(status);  // many copies of a checkpoint leave it out
        model->state = state;
        model->state.with_draft_head = false;
        model->network = {};
        model->recoding = {formats};
        binder = unused;
        status = bind_network(config, binder, model->state, &model->network);
        if (!status.ok()) return quantization.ok() ? status : quantization;
    }
    model->weight_bytes = binder.bytes;
    model->ngram_bytes = binder.ngram_bytes;
    model->small_bytes = binder.small_bytes;
    model->vectors = std::move(binder.vectors);
    checkpoint_forget_names(model->checkpoint);
    if (model->checkpoint.has_headers_only) model->checkpoint = {};
    return {};
}

}  // namespace spillway
