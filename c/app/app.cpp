#include "app/app.h"

#include <nlohmann/json.hpp>

#include "models/manifest.h"

namespace spillway {

static HubSettings hub_of(const App& app) {
    HubSettings hub = hub_settings(app.environment);
    hub.vet = [](const std::string& folder) {  // before a terabyte is fetched in vain
        ModelConfig config;
        return config_open(folder, &config);
    };
    return hub;
}

// A manifest's name stands for its hub id.
static std::string expand_name(const std::string& model) {
    Json manifest;
    return !path_exists(model) && find_manifest(model, &manifest) ? manifest["hub_id"].get<std::string>()
                                                                  : model;
}

Status pull_command(App& app) {
    std::string folder;
    TRY(hub_pull(hub_settings(app.environment), expand_name(app.options.model), Fetch::everything,
                 app.monitor, &folder));
    return print_line(app, folder);
}

Status find_model(App& app, Fetch fetch, std::string* folder, ModelConfig* config) {
    const Family* only = app.options.only_family;
    const std::string& model = app.options.model;
    if (model.empty() && only) return wrong_usage("name a model: %s MODEL", only->name);
    const std::string name = expand_name(model.empty() ? kStarterModel : model);
    TRY(resolve_model(hub_of(app), name, only ? Fetch::no_weights : fetch, app.monitor, folder));
    TRY(config_open(*folder, config));
    if (!only) return {};
    if (config->family != only)
        return fail("%s is a %s model, and this is %s; run it with spillway", model.c_str(),
                    config->model_type.c_str(), only->name);
    return resolve_model(hub_of(app), name, fetch, app.monitor, folder);
}

Status load_model(App& app, const std::string& folder, const EngineSettings& settings, LoadedModel* loaded) {
    Model& model = loaded->model;
    TRY(model_open(folder, state_for(settings), &model));
    // A job's round trip to a GPU takes as long as the CPU needs for a megabyte or two of weights.
    const int64_t bytes = checkpoint_bytes(model.checkpoint);
    const bool gpu_is_worthwhile = bytes / model.network.layers > (4 << 20);
    MachineSettings machine = app.options.machine;
    TRY(choose_gpus(app.options, app.environment, model.family, gpu_is_worthwhile, &machine.gpus));
    TRY(machine_open(machine, app.monitor, &loaded->machine));
    TRY(engine_open(loaded->machine, model, settings, app.monitor, &loaded->engine));
    return bytes < available_ram_bytes() / 10 * 9 ? checkpoint_preload(model.checkpoint, app.monitor)
                                                  : Status{};
}

Status read_token_file(const std::string& path, std::vector<int32_t>* tokens) {
    Json list;
    TRY(read_json(path, &list));
    if (!list.is_array() || list.empty())
        return fail("%s must hold a JSON array of one or more token ids", path.c_str());
    for (const Json& id : list) {
        if (!id.is_number_unsigned() || id.get<uint64_t>() >= kMaxVocab)
            return fail("%s: entry %zu is %.40s, which is no token id", path.c_str(), tokens->size() + 1,
                        dump_json(id).c_str());
        tokens->push_back(id.get<int32_t>());
    }
    return {};
}

Json statistics_json(const Statistics& s, const ExpertCounts& counts) {
    Json experts;
    for (int i = 0; i < kBackends; i++) experts[kBackendNames[i]] = counts.pairs[i];
    return {{"prompt_tokens", s.prompt_tokens},
            {"cached_tokens", s.cached_tokens},
            {"generated_tokens", s.generated_tokens},
            {"prefill_tok_s", prefill_rate(s)},
            {"decode_tok_s", decode_rate(s)},
            {"experts", experts},
            {"fallbacks", counts.fallbacks},
            {"disk_bytes", disk_read_bytes()},
            {"prefill_passes", s.prefill_passes},
            {"indexer_chunks", 0},
            {"drafted", 0},
            {"accepted", 0}};
}

Status print_line(App& app, std::string_view text) {
    TRY(console_content(app.console, text));
    return console_end_answer(app.console);
}

}  // namespace spillway
