#include "hub/blob.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/file.h"

namespace spillway {

namespace {

struct CloseDigest {
    void operator()(EVP_MD_CTX* digest) const { EVP_MD_CTX_free(digest); }
};

struct Blob {  // a file on disk, hashed as far as it is known
    const HubFile& listed;
    const Tally& tally;
    File file{};
    std::unique_ptr<EVP_MD_CTX, CloseDigest> digest{EVP_MD_CTX_new()};
    int64_t hashed_bytes = 0;
};

}  // namespace

static std::string partial_path(const std::string& path) { return path + ".incomplete"; }

int64_t size_on_disk(const std::string& path) {
    struct stat info;
    return stat(path.c_str(), &info) == 0 ? info.st_size : -1;
}

int64_t blob_missing_bytes(const std::string& path, const HubFile& file) {
    return file.bytes - std::clamp<int64_t>(size_on_disk(partial_path(path)), 0, file.bytes);
}

static void report(const Tally& tally, int64_t bytes) {
    progress(tally.monitor, tally.task, tally.earlier_bytes + bytes, tally.total_bytes, Unit::bytes);
}

static void hash_more(Blob& blob, std::string_view data) {
    EVP_DigestUpdate(blob.digest.get(), data.data(), data.size());
    blob.hashed_bytes += int64_t(data.size());
}

// Opens the file and hashes what it holds, reporting that to `tally`.
static Status blob_open(const std::string& path, int flags, const Tally& tally, Blob* blob) {
    const HubFile& listed = blob->listed;
    if (!blob->digest ||
        !EVP_DigestInit_ex(blob->digest.get(), listed.in_lfs ? EVP_sha256() : EVP_sha1(), nullptr))
        return fail("OpenSSL cannot hash %s", listed.path.c_str());
    const std::string git_header = strf("blob %ld", listed.bytes);  // hashed with its closing zero
    if (!listed.in_lfs) EVP_DigestUpdate(blob->digest.get(), git_header.c_str(), git_header.size() + 1);

    TRY(file_open(path, flags, &blob->file));
    std::string buffer(1 << 20, '\0');
    while (const ssize_t got = read(blob->file.fd, buffer.data(), buffer.size())) {
        if (is_cancelled(tally.monitor)) return cancelled();
        if (got < 0) return fail("cannot read %s: %s", path.c_str(), strerror(errno));
        hash_more(*blob, {buffer.data(), size_t(got)});
        report(tally, blob->hashed_bytes);
    }
    return {};
}

static bool hash_matches(Blob& blob) {
    unsigned char hash[EVP_MAX_MD_SIZE];
    unsigned hash_bytes = 0;
    EVP_DigestFinal_ex(blob.digest.get(), hash, &hash_bytes);
    std::string hex;
    for (unsigned i = 0; i < hash_bytes; i++) hex += strf("%02x", hash[i]);
    return blob.hashed_bytes == blob.listed.bytes && hex == blob.listed.hash;
}

Status blob_check(const std::string& path, const HubFile& file, const Tally& tally, bool* intact) {
    Blob blob{file, tally};
    TRY(blob_open(path, O_RDONLY, tally, &blob));
    *intact = hash_matches(blob);
    return {};
}

static Status take_piece(void* context, int64_t offset_bytes, std::string_view data) {
    Blob& blob = *static_cast<Blob*>(context);
    if (offset_bytes + int64_t(data.size()) > blob.listed.bytes)
        return fail("the server sent more than the %ld bytes listed for %s", blob.listed.bytes,
                    blob.listed.path.c_str());
    data.remove_prefix(std::min(data.size(), size_t(blob.hashed_bytes - offset_bytes)));
    TRY(file_write_at(blob.file, blob.hashed_bytes, data));
    hash_more(blob, data);
    report(blob.tally, blob.hashed_bytes);
    return {};
}

static Status complete(Http& http, const std::string& url, const std::string& partial, Blob* blob) {
    const HubFile& file = blob->listed;
    const Tally resuming{http.monitor, "Resuming " + file.path, size_on_disk(partial)};
    TRY(blob_open(partial, O_RDWR | O_CREAT, resuming, blob));
    if (blob->hashed_bytes < file.bytes)
        TRY(http_get(http, url, file.path, blob->hashed_bytes, {blob, take_piece}));
    if (blob->hashed_bytes < file.bytes)
        return fail("the server sent %ld of the %ld bytes of %s; try again", blob->hashed_bytes, file.bytes,
                    file.path.c_str());
    // Without this, a power cut could leave the final name on a file with holes.
    if (fdatasync(blob->file.fd) != 0) return fail("cannot write %s: %s", partial.c_str(), strerror(errno));
    return {};
}

Status blob_download(Http& http, const std::string& url, const std::string& path, const HubFile& file,
                     const Tally& tally) {
    const std::string partial = partial_path(path);
    for (const bool last_try : {false, true}) {  // the fault may lie in the bytes that were on disk
        Blob blob{file, tally};
        TRY(complete(http, url, partial, &blob));
        if (hash_matches(blob)) return rename_file(partial, path);
        unlink(partial.c_str());
        if (!last_try) notice(http.monitor, file.path + " does not match its hash; starting it again");
    }
    return fail("%s from %s does not match its hash %s", file.path.c_str(), http.settings.endpoint.c_str(),
                file.hash.c_str());
}

}  // namespace spillway
