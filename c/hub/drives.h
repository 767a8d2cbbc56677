// Where the files of a download go, and whether there is room for them.
#pragma once

#include "hub/cache.h"

namespace spillway {

// Assigns each shard whose download has not begun to one of the folders, evenly by bytes as far as they have
// room. The cache gets links to them, which later runs follow.
Status spread_files(const CachedModel& model, const std::string& commit, std::span<const HubFile> files,
                    std::span<const std::string> folders);

// Fails unless every drive has room for what is yet to be fetched to it.
Status check_drives(const CachedModel& model, const std::string& commit, std::span<const HubFile> files,
                    int64_t* need_bytes);

}  // namespace spillway
