// The known models, from models/*.json, compiled in. Each has a hub_id, the vendor's sampling defaults,
// and the config that gives its shape. One that is "like" another is a merge patch on it.
#pragma once

#include "base/json.h"

namespace spillway {

constexpr const char* kStarterModel = "smollm2-1.7b";

// Case, and - against _, do not matter. The hub id names a manifest too.
bool find_manifest(std::string_view name, Json* manifest);
// The manifest of the model that has this config's type and widths.
bool match_manifest(const Json& config, Json* manifest);
std::string manifest_names();  // "a, b, c"

struct KnownModel {
    std::string name, hub_id;
};

std::vector<KnownModel> known_models();

}  // namespace spillway
