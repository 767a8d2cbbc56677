#include "models/model.h"

#include <nlohmann/json.hpp>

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
    TRY(read_json(folder + "/config.json", &json));
    return config_from(json, folder + "/config.json", config);
}

Status bind_network(const ModelConfig& config, Binder& binder, StateLayout& state, Network* network) {
    Status status;
    const Fields top = fields_of(*config.json, config.source, &status);
    const char* key = config.family->config_section;
    config.family->bind(key ? section(top, key) : top, binder, state, network);
    TRY(status);
    return binder_status(binder);
}

Status model_open(const std::string& folder, const StateLayout& state, Model* model) {
    ModelConfig config;
    TRY(config_open(folder, &config));
    model->family = config.family;
    model->model_type = config.model_type;
    model->is_synthetic = config.json->contains("synthetic_seed");
    model->state = state;
    TRY(checkpoint_open(folder, &model->checkpoint));
    Binder binder = {&model->checkpoint};
    TRY(bind_network(config, binder, model->state, &model->network));
    model->vectors = std::move(binder.vectors);
    checkpoint_forget_names(model->checkpoint);
    return {};
}

}  // namespace spillway
