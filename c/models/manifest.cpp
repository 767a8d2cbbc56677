#include "models/manifest.h"

#include <nlohmann/json.hpp>

namespace spillway {

struct Embedded {
    std::string_view name, json;
};

constexpr Embedded kManifests[] = {
#include "manifests.inc"
};

static bool same_name(std::string_view a, std::string_view b) {
    const auto fold = [](unsigned char c) { return c == '_' ? '-' : tolower(c); };
    return std::ranges::equal(a, b, {}, fold, fold);
}

static Json expand(const Embedded& embedded) {
    Json own = Json::parse(embedded.json);
    if (!own.contains("like")) return own;
    Json merged = expand(*std::ranges::find(kManifests, own["like"].get<std::string>(), &Embedded::name));
    merged.merge_patch(own);
    return merged;
}

bool find_manifest(std::string_view name, Json* manifest) {
    return std::ranges::any_of(kManifests, [&](const Embedded& embedded) {
        *manifest = expand(embedded);
        return same_name(name, embedded.name) || same_name(name, (*manifest)["hub_id"].get<std::string>());
    });
}

static Json signature(const Json& config) {
    const Json& sizes = config.contains("text_config") ? config["text_config"] : config;
    return {config.value("model_type", Json()), sizes.value("hidden_size", Json()),
            sizes.value("vocab_size", Json())};
}

bool match_manifest(const Json& config, Json* manifest) {
    return std::ranges::any_of(kManifests, [&](const Embedded& embedded) {
        *manifest = expand(embedded);
        return signature((*manifest)["config"]) == signature(config);
    });
}

std::vector<KnownModel> known_models() {
    std::vector<KnownModel> models;
    for (const Embedded& embedded : kManifests)
        models.push_back({std::string(embedded.name), expand(embedded)["hub_id"].get<std::string>()});
    return models;
}

std::string manifest_names() {
    std::string names;
    for (const Embedded& embedded : kManifests) names.append(names.empty() ? "" : ", ").append(embedded.name);
    return names;
}

}  // namespace spillway
