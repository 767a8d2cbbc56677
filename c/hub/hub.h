// Models from the Hugging Face hub, kept in the cache that huggingface_hub uses too.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/monitor.h"
#include "base/status.h"

namespace spillway {

struct HubSettings {
    std::string endpoint;      // "https://huggingface.co"
    std::string token;         // may be empty; sent to the endpoint's host alone
    std::string cache_folder;  // holds the models--org--name folders
    std::string ca_file;       // certificates to trust; empty for those libcurl was built with
    bool offline = false;      // use the cache only

    double stall_seconds = 30;     // a transfer this long without data is cut and retried
    double retry_seconds = 1;      // the first pause before a retry; it doubles, up to 30 times that
    double outage_seconds = 1800;  // how long a transfer may go on failing without a new byte

    std::vector<std::string> drives = {};  // folders to spread the shards over, instead of the cache

    // Optional. Given a folder with the small files, and the names of the shards that are to come, before any
    // is fetched; for GGUF, the first of their headers stands for the folder. A failure stops the download.
    // Not called under Fetch::no_weights, nor for a model that is resolved from disk.
    std::function<Status(const std::string& folder, const std::vector<std::string>& shards)> vet = {};
    // Optional. Given the bytes of weights that are about to be fetched. A failure stops the download.
    std::function<Status(int64_t bytes)> confirm = {};
};

// Follows huggingface_hub: HF_ENDPOINT, HF_TOKEN or the token file, HF_HUB_CACHE, HF_HOME,
// XDG_CACHE_HOME, HOME, HF_HUB_OFFLINE and SSL_CERT_FILE. `lookup` gives a variable's value, or null.
HubSettings hub_settings(const char* (*lookup)(const char* name));

enum class Fetch { everything, no_weights };

// A hub id is ORG/NAME, then perhaps @ and a branch, tag or commit; without that it means the main branch.
// Last may come a colon and the name of a GGUF variant. The "folder" of such a model is its first file.

struct HubVariant {
    std::string name;
    int64_t bytes;
    std::string header_path;  // of its first file
    Status verdict;           // whether its headers can be used
};

// Updates the cache to match the hub, and gives the snapshot's folder. Files already there
// are checked against their hashes, and fetched again if damaged. If the repository has only GGUF files and
// the id names no variant, `variants` gets them all, from the smallest up, and only headers are fetched.
Status hub_pull(const HubSettings& settings, const std::string& hub_id, const Monitor& monitor,
                std::string* folder, std::vector<HubVariant>* variants = nullptr);

// Gives the folder with the config.json of `model`, or its first GGUF file. `model` is a checkpoint folder, a
// GGUF file, a cache folder (models--org--name, or a snapshot in it) or a hub id. A hub id that is whole in
// the cache needs no network; otherwise the rest of it is downloaded, after a notice of its size. Under
// Fetch::no_weights, the header of a GGUF file stands in for a file that is not in the cache.
Status resolve_model(const HubSettings& settings, const std::string& model, Fetch fetch,
                     const Monitor& monitor, std::string* folder);

}  // namespace spillway
