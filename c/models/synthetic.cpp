#include "models/synthetic.h"

#include <nlohmann/json.hpp>

#include <filesystem>

#include "models/manifest.h"
#include "store/synthetic.h"
#include "tables/bind.h"
#include "text/synthetic.h"

namespace spillway {

Status shape_open(const std::string& shape, ModelConfig* config) {
    Json json;
    if (path_exists(shape + "/config.json")) return config_open(shape, config);
    if (find_manifest(shape, &json)) return config_from(json["config"], shape, config);
    if (!path_exists(shape))
        return fail("%s is neither a config.json nor one of %s", shape.c_str(), manifest_names().c_str());
    TRY(read_json(shape, &json));
    return config_from(json, shape, config);
}

static Json& sizes_in(Json& config) {
    return config.contains(kTextSection) && config[kTextSection].is_object() ? config[kTextSection] : config;
}

static Status clear_folder(const std::string& folder) {
    TRY(make_folders(folder));
    std::error_code error;
    if (std::filesystem::is_empty(folder, error)) return {};
    Json old;
    if (!read_json(folder + "/config.json", &old).ok() || !old.contains("synthetic_seed"))
        return fail("%s holds files that synth did not write; name a new or empty folder", folder.c_str());
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
        const std::string name = entry.path().filename();
        if ((name.starts_with("model") && name.find(".safetensors") != name.npos) ||
            name == "tiktoken.model" || name == "tokenizer.json")
            std::filesystem::remove(entry, error);
    }
    return {};
}

static int64_t most_ngram_rows(const SyntheticSettings& settings) {
    constexpr int64_t kFewRows = 100'000;
    if (settings.ngram_rows) return settings.ngram_rows;
    return settings.layers || settings.experts ? kFewRows : INT64_MAX;
}

Status write_synthetic_model(Pool& pool, ModelConfig& config, const SyntheticSettings& settings,
                             const std::string& folder, const Monitor& monitor, int64_t* vocab) {
    const Family& family = *config.family;
    Json& json = *config.json;
    Binder binder;
    StateLayout state = {.with_draft_head = settings.draft_head};
    Network network;
    TRY(bind_network(config, binder, state, &network));  // so that only a valid config is edited
    if (settings.layers > network.layers)
        return wrong_usage("--layers %ld: %s has only %ld", settings.layers, config.source.c_str(),
                           network.layers);
    if (settings.draft_head && !family.announce_head)
        return wrong_usage("--draft-head: a %s model has none", config.model_type.c_str());
    Json& sizes = sizes_in(json);
    const Json before = sizes;
    TRY(family.resize(sizes, settings.layers, settings.experts));
    if (settings.draft_head) family.announce_head(sizes, before);
    resize_tables(sizes, most_ngram_rows(settings));
    json["synthetic_seed"] = settings.seed;

    binder = {};
    TRY(bind_network(config, binder, state, &network));
    *vocab = network.vocab;
    TRY(clear_folder(folder));
    if (has_token_classes(sizes_in(json))) {
        TRY(write_synthetic_tokenizer(folder, config.model_type, network.vocab));
        TRY(count_token_classes(folder, sizes_in(json)));
    }
    TRY(write_file(folder + "/config.json", dump_json(json, 2) + "\n"));
    return write_synthetic_shards(pool, folder, binder.listing, settings.seed, monitor);
}

}  // namespace spillway
