// The layout that huggingface_hub gives a model in its cache:
//   models--ORG--NAME/blobs/HASH             a file's bytes once verified, or a link to them on another drive
//   models--ORG--NAME/snapshots/COMMIT/PATH  a link to its blob
//   models--ORG--NAME/refs/REVISION          the commit in use for a branch or tag
//   .locks/models--ORG--NAME/HASH.lock       held by whoever downloads that blob
// We add:
//   models--ORG--NAME/headers/COMMIT/PATH.header  the start of a GGUF file
//   models--ORG--NAME/unfinished/COMMIT/PATH      a link to the blob of a GGUF file that is being fetched
#pragma once

#include <string>

#include "base/file.h"
#include "hub/listing.h"
#include "store/gguf_files.h"

namespace spillway {

struct CachedModel {
    std::string folder, locks_folder;
};

CachedModel cached_model(const std::string& cache_folder, const std::string& hub_id);
std::string blob_path(const CachedModel& model, const HubFile& file);
std::string snapshot_path(const CachedModel& model, const std::string& commit);
std::string header_path(const CachedModel& model, const std::string& commit, const HubFile& file);

// Where the blob's bytes are or will be stored: blob_path, or its target if it is a link to another drive.
std::string blob_home(const CachedModel& model, const HubFile& file);
// The file's path in the snapshot if that exists, or else blob_path. On a filesystem without symbolic links
// the snapshot holds the files themselves.
std::string stored_path(const CachedModel& model, const std::string& commit, const HubFile& file);

// Closing `lock` releases it. `is_locked` is false if another process has the blob.
Status try_lock_blob(const CachedModel& model, const HubFile& file, File* lock, bool* is_locked);
Status link_blob(const CachedModel& model, const std::string& commit, const HubFile& file);
// An unfinished blob has only its hash for a name. These links say which variant it belongs to.
Status mark_unfinished(const CachedModel& model, const std::string& commit, const HubFile& file);
void unmark_unfinished(const CachedModel& model, const std::string& commit, const HubFile& file);
Status set_ref(const CachedModel& model, const std::string& revision, const std::string& commit);

constexpr const char* kMainBranch = "main";

// The snapshot of a branch, tag or commit; for the main branch, failing that, the newest. Empty if there is
// none.
std::string find_snapshot(const std::string& model_folder, const std::string& revision = kMainBranch);

// The first file of a GGUF variant that is whole in the cache, or else empty. Pulling one variant moves the
// main branch for all, so its older snapshots count too.
std::string find_cached_gguf(const std::string& model_folder, const std::string& revision,
                             const std::string& variant, Match match);

// Judged without the hub's listing, since other tools fetch only the files that they need.
bool has_small_files(const std::string& snapshot);
bool has_weights(const std::string& snapshot);

}  // namespace spillway
