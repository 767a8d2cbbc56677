#include "hub/blob.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace spillway {

constexpr int64_t kHashBytes = 4 << 20;
constexpr const char *kPrefix = ".incomplete", *kParts = ".parts", *kGaps = ".missing";

void CloseDigest::operator()(EVP_MD_CTX* digest) const { EVP_MD_CTX_free(digest); }

int64_t size_on_disk(const std::string& path) {
    struct stat info;
    return stat(path.c_str(), &info) == 0 ? info.st_size : -1;
}

// A list that is lost or damaged counts everything as missing. A wrong one shows in the hash.
static std::vector<ByteRange> read_gaps(const std::string& path, int64_t file_bytes) {
    std::string list;
    const Status read = read_file(path + kGaps, &list);
    std::vector<ByteRange> gaps(list.size() / sizeof(ByteRange));
    list.copy(reinterpret_cast<char*>(gaps.data()), gaps.size() * sizeof(ByteRange));
    bool is_sound = read.ok();
    int64_t end = 0;
    for (const ByteRange& gap : gaps) {
        is_sound &= gap.begin >= end && gap.end > gap.begin && gap.end <= file_bytes;
        end = gap.end;
    }
    is_sound &= size_on_disk(path + kParts) == file_bytes;
    return is_sound ? gaps : std::vector<ByteRange>{{0, file_bytes}};
}

std::vector<ByteRange> missing_ranges(const std::string& path, const HubFile& file) {
    if (path_exists(path + kParts)) return read_gaps(path, file.bytes);
    const int64_t have_bytes = std::max<int64_t>(0, size_on_disk(path + kPrefix));
    if (have_bytes >= file.bytes) return {};
    return {{have_bytes, file.bytes}};
}

int64_t missing_bytes(const std::string& path, const HubFile& file) {
    int64_t bytes = 0;
    for (const ByteRange& gap : missing_ranges(path, file)) bytes += gap.end - gap.begin;
    return bytes;
}

static Status start_hash(const HubFile& listed, Blob* blob) {
    blob->listed = &listed;
    blob->hashed_bytes = 0;
    blob->digest.reset(EVP_MD_CTX_new());
    const bool has_started =
        blob->digest &&
        EVP_DigestInit_ex(blob->digest.get(), listed.in_lfs ? EVP_sha256() : EVP_sha1(), nullptr);
    if (!has_started) return fail("OpenSSL cannot hash %s", listed.path.c_str());
    const std::string git_header = strf("blob %ld", listed.bytes);  // hashed with its closing zero
    if (!listed.in_lfs) EVP_DigestUpdate(blob->digest.get(), git_header.c_str(), git_header.size() + 1);
    return {};
}

Status blob_open(const std::string& path, const HubFile& file, Blob* blob) {
    blob->path = path;
    TRY(start_hash(file, blob));
    return file_open(path + (path_exists(path + kParts) ? kParts : kPrefix), O_RDWR | O_CREAT, &blob->file);
}

// huggingface_hub would take a file with gaps for a whole prefix, so such a file has another name.
Status blob_save_gaps(Blob& blob, std::span<const ByteRange> gaps) {
    const bool is_prefix = blob.file.path.ends_with(kPrefix);
    if (is_prefix && gaps.size() <= 1) return {};
    TRY(write_file(blob.path + kGaps, {reinterpret_cast<const char*>(gaps.data()), gaps.size_bytes()}));
    if (!is_prefix) return {};
    TRY(rename_file(blob.file.path, blob.path + kParts));
    blob.file.path = blob.path + kParts;
    const int sized = ftruncate(blob.file.fd, blob.listed->bytes);
    return sized == 0 ? Status{} : fail("cannot write %s: %s", blob.file.path.c_str(), strerror(errno));
}

Status blob_hash_some(Blob& blob, int64_t end_bytes) {
    std::string data;
    TRY(file_read_at(blob.file, blob.hashed_bytes, std::min(kHashBytes, end_bytes - blob.hashed_bytes),
                     &data));
    EVP_DigestUpdate(blob.digest.get(), data.data(), data.size());
    blob.hashed_bytes += std::ssize(data);
    return {};
}

static bool hash_matches(Blob& blob) {
    unsigned char hash[EVP_MAX_MD_SIZE];
    unsigned hash_bytes = 0;
    EVP_DigestFinal_ex(blob.digest.get(), hash, &hash_bytes);
    std::string hex;
    for (unsigned i = 0; i < hash_bytes; i++) hex += strf("%02x", hash[i]);
    return size_on_disk(blob.file.path) == blob.listed->bytes && hex == blob.listed->hash;
}

Status blob_finish(Blob& blob, bool* is_intact) {
    *is_intact = hash_matches(blob);
    if (*is_intact) {
        // Without this, a power cut could leave the final name on a file with holes.
        const int synced = fdatasync(blob.file.fd);
        if (synced != 0) return fail("cannot write %s: %s", blob.file.path.c_str(), strerror(errno));
        TRY(rename_file(blob.file.path, blob.path));
    } else {
        unlink(blob.file.path.c_str());
    }
    unlink((blob.path + kGaps).c_str());
    return {};
}

Status blob_check(const std::string& path, const HubFile& file,
                  const std::function<Status(int64_t)>& on_progress, bool* is_intact) {
    Blob blob;
    TRY(start_hash(file, &blob));
    TRY(file_open(path, O_RDONLY, &blob.file));
    while (blob.hashed_bytes < file.bytes) {
        TRY(blob_hash_some(blob, file.bytes));
        TRY(on_progress(blob.hashed_bytes));
    }
    *is_intact = hash_matches(blob);
    return {};
}

}  // namespace spillway
