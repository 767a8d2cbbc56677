// Which files a repository has, and which of them make up the model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "hub/http.h"

namespace spillway {

struct HubFile {
    std::string path;  // relative, and checked to stay inside the snapshot
    int64_t bytes;
    bool in_lfs;
    std::string hash;  // hex: sha256 if in LFS, else git's sha1. It names the blob in the cache.
};

struct Listing {
    std::string commit;
    std::vector<HubFile> small_files;  // config.json comes last, if there is one
    std::vector<HubFile> weights;      // safetensors; copies in other formats are left out
    std::vector<HubFile> gguf_files;
};

// `revision` is a branch, a tag or a commit.
Status fetch_listing(Http& http, const std::string& hub_id, const std::string& revision, Listing* listing);

// Whether a relative path stays inside its folder.
bool stays_inside(const std::string& path);

bool is_commit(std::string_view text);

}  // namespace spillway
