// One file's bytes on disk: those that have arrived, and checking them against the listing.
//   PATH.incomplete  its first bytes, as huggingface_hub leaves and continues them
//   PATH.parts       instead, once it is fetched in several places; PATH.missing then lists the gaps
#pragma once

#include <openssl/types.h>

#include "base/file.h"
#include "hub/listing.h"

namespace spillway {

struct ByteRange {
    int64_t begin, end;
};

struct CloseDigest {
    void operator()(EVP_MD_CTX* digest) const;
};

struct Blob {
    const HubFile* listed = nullptr;
    std::string path;  // its final name, which it gets once verified
    File file;
    std::unique_ptr<EVP_MD_CTX, CloseDigest> digest;
    int64_t hashed_bytes = 0;
};

int64_t size_on_disk(const std::string& path);  // -1 if absent
// What a download to `path` has yet to fetch, in order.
std::vector<ByteRange> missing_ranges(const std::string& path, const HubFile& file);
int64_t missing_bytes(const std::string& path, const HubFile& file);

// Opens what has arrived, or a new file.
Status blob_open(const std::string& path, const HubFile& file, Blob* blob);
// Records the missing ranges on disk. Call it before writing any byte beyond a gap.
Status blob_save_gaps(Blob& blob, std::span<const ByteRange> gaps);
// Hashes a few more megabytes, if there are any before `end_bytes`.
Status blob_hash_some(Blob& blob, int64_t end_bytes);
// Call it once every byte is hashed. It renames the file to `path` if the hash matches, or else deletes it.
Status blob_finish(Blob& blob, bool* is_intact);

// Hashes a whole file, and calls `on_progress` with the bytes so far. A failure from that stops the check.
Status blob_check(const std::string& path, const HubFile& file,
                  const std::function<Status(int64_t)>& on_progress, bool* is_intact);

}  // namespace spillway
