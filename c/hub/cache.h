// The layout that huggingface_hub gives a model in its cache:
//   models--ORG--NAME/blobs/HASH             a file's bytes; HASH.incomplete until verified
//   models--ORG--NAME/snapshots/COMMIT/PATH  a link to its blob
//   models--ORG--NAME/refs/main              the commit in use
//   .locks/models--ORG--NAME/HASH.lock       held by whoever downloads that blob
#pragma once

#include <string>

#include "base/file.h"
#include "hub/listing.h"

namespace spillway {

struct CachedModel {
    std::string folder, locks_folder;
};

CachedModel cached_model(const std::string& cache_folder, const std::string& hub_id);
std::string blob_path(const CachedModel& model, const HubFile& file);
std::string snapshot_path(const CachedModel& model, const std::string& commit);

// Waits for any other process that has the blob. Closing `lock` releases it.
Status lock_blob(const CachedModel& model, const HubFile& file, const Monitor& monitor, File* lock);
Status link_blob(const CachedModel& model, const std::string& commit, const HubFile& file);
Status set_main(const CachedModel& model, const std::string& commit);

// The snapshot of the main branch, or else the newest one; empty if there is none.
std::string find_snapshot(const std::string& model_folder);

// Judged without the hub's listing, since other tools fetch only the files that they need.
bool has_small_files(const std::string& snapshot);
bool has_weights(const std::string& snapshot);

}  // namespace spillway
