// One file's bytes: downloading them and checking them against the listing.
#pragma once

#include <cstdint>
#include <string>

#include "hub/listing.h"

namespace spillway {

// One task's progress over several files.
struct Tally {
    const Monitor& monitor;
    std::string task;
    int64_t total_bytes;
    int64_t earlier_bytes = 0;  // of the files that are done
};

int64_t size_on_disk(const std::string& path);  // -1 if absent
// The bytes that a download to `path` has yet to fetch.
int64_t blob_missing_bytes(const std::string& path, const HubFile& file);

Status blob_check(const std::string& path, const HubFile& file, const Tally& tally, bool* intact);
// Continues `path`.incomplete, and renames it once its size and hash are right.
Status blob_download(Http& http, const std::string& url, const std::string& path, const HubFile& file,
                     const Tally& tally);

}  // namespace spillway
