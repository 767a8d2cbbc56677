// What the Hugging Face cache holds, and removing a model from it.
#pragma once

#include "hub/cache.h"

namespace spillway {

struct StoredModel {
    std::string hub_id, variant;  // a GGUF variant, or empty for the whole repository
    std::string path;             // its snapshot or first file; empty if it has none
    bool is_whole = false;
    std::vector<std::string> files = {};  // its data on any drive, and the links to that
    int64_t bytes = 0;
};

// A repository with GGUF files counts once for each variant.
std::vector<StoredModel> stored_models(const std::string& cache_folder);

// `name` is ORG/NAME, or ORG/NAME:QUANT.
Status find_stored_model(const std::string& cache_folder, const std::string& name, StoredModel* model);

// Fails, with nothing removed, while a part of the repository is being downloaded.
Status remove_stored_model(const std::string& cache_folder, const StoredModel& model);

}  // namespace spillway
