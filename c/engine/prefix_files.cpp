#include "engine/prefix_files.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/memory.h"
#include "base/os.h"
#include "device/batch.h"

namespace spillway {

// A record is its counts, its tokens, and the names of its pages, fixed block and logits. The version is part
// of the key, so that another version's records are never read, and age out.
constexpr std::string_view kVersion = "spillway prefix 1\n";
constexpr size_t kNameBytes = 2 * SHA256_DIGEST_LENGTH, kKeyBytes = 16;
constexpr int64_t kFileBlockBytes = 4096;
constexpr double kRecountSeconds = 60;  // other processes write here too

namespace {

struct Counts {
    int64_t tokens, committed, has_fixed, has_logits;
};

struct Entry {
    std::pair<int64_t, int64_t> used;  // seconds and nanoseconds
    std::string name;
    int64_t bytes;
};

}  // namespace

static std::string digest(std::string_view bytes) {
    uint8_t hash[SHA256_DIGEST_LENGTH];
    SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), hash);
    std::string hex;
    for (const uint8_t byte : hash) hex += strf("%02x", byte);
    return hex;
}

static std::string path_of(const PrefixFolder& folder, const std::string& name) {
    return folder.path + '/' + name;
}

bool touch_file(const PrefixFolder& folder, const std::string& name) {
    return utimensat(AT_FDCWD, path_of(folder, name).c_str(), nullptr, 0) == 0;
}

void drop_file(const PrefixFolder& folder, const std::string& name) { unlink(path_of(folder, name).c_str()); }

// The oldest first. What a killed process left half written is among them.
static std::vector<Entry> count_files(PrefixFolder& folder) {
    std::vector<Entry> entries;
    folder.used_bytes = 0;
    folder.counted_seconds = now_seconds();
    for (std::string& name : list_folder(folder.path)) {
        struct stat info;
        if (lstat(path_of(folder, name).c_str(), &info) != 0 || !S_ISREG(info.st_mode)) continue;
        entries.push_back({{info.st_mtim.tv_sec, info.st_mtim.tv_nsec},
                           std::move(name),
                           round_up(info.st_size, kFileBlockBytes)});
        folder.used_bytes += entries.back().bytes;
    }
    std::ranges::sort(entries, {}, &Entry::used);
    return entries;
}

// It frees a tenth more than it must, so that counting is rare.
static void make_room(PrefixFolder& folder, int64_t bytes) {
    const auto fits = [&](int64_t more_bytes) { return folder.used_bytes + more_bytes <= folder.max_bytes; };
    if (fits(bytes) && now_seconds() - folder.counted_seconds < kRecountSeconds) return;
    const std::vector<Entry> entries = count_files(folder);
    if (fits(bytes)) return;
    for (const Entry& entry : entries) {
        if (fits(bytes + folder.max_bytes / 10)) break;
        drop_file(folder, entry.name);
        folder.used_bytes -= entry.bytes;
    }
}

Status prefix_folder_open(const std::string& path, int64_t max_bytes, std::string_view identity,
                          PrefixFolder* folder, std::vector<std::string>* records) {
    TRY(make_private_folder(path));
    *folder = {path, digest(std::string(kVersion).append(identity)).substr(0, kKeyBytes) + '-', max_bytes};
    for (const Entry& entry : count_files(*folder))
        if (entry.name.starts_with(folder->key) && entry.name.size() == folder->key.size() + kNameBytes)
            records->push_back(entry.name);
    int64_t free_bytes = 0;
    TRY(free_space(path, &free_bytes));
    folder->max_bytes = std::min(max_bytes, (free_bytes + folder->used_bytes) / 2);
    make_room(*folder, 0);
    return {};
}

static Status write_new(PrefixFolder& folder, const std::string& name, std::string_view bytes) {
    if (touch_file(folder, name)) return {};
    const int64_t disk_bytes = round_up(std::ssize(bytes), kFileBlockBytes);
    make_room(folder, disk_bytes);
    TRY(check_space(folder.path, disk_bytes));
    folder.used_bytes += disk_bytes;
    return replace_file(path_of(folder, name), [&](const File& file) -> Status {
        fchmod(file.fd, 0600);
        TRY(file_write_at(file, 0, bytes));
        // Left in the page cache, large files would push out the weights.
        if (bytes.size() >= 1 << 20 && fdatasync(file.fd) == 0)
            posix_fadvise(file.fd, 0, 0, POSIX_FADV_DONTNEED);
        return {};
    });
}

Status write_block(PrefixFolder& folder, std::string_view bytes, std::string* name) {
    return write_new(folder, *name = digest(bytes), bytes);
}

Status write_record(PrefixFolder& folder, const Record& record, std::string* name) {
    const Counts counts = {std::ssize(record.tokens), record.committed, !record.fixed.empty(),
                           !record.logits.empty()};
    std::string bytes(reinterpret_cast<const char*>(&counts), sizeof counts);
    bytes.append(reinterpret_cast<const char*>(record.tokens.data()), record.tokens.size() * sizeof(int32_t));
    for (const std::string& page : record.pages) bytes += page;
    bytes += record.fixed + record.logits;
    return write_new(folder, *name = folder.key + digest(bytes), bytes);
}

static Status damaged(const PrefixFolder& folder, const std::string& name) {
    drop_file(folder, name);
    return fail("%s is damaged", path_of(folder, name).c_str());
}

Status read_block(const PrefixFolder& folder, const std::string& name, int64_t bytes, std::string* data) {
    File file;
    TRY(file_open(path_of(folder, name), O_RDONLY, &file));
    if (!file_read_at(file, 0, bytes, data).ok() || digest(*data) != name) return damaged(folder, name);
    posix_fadvise(file.fd, 0, 0, POSIX_FADV_DONTNEED);
    touch_file(folder, name);
    return {};
}

Status read_record(const PrefixFolder& folder, const std::string& name, Record* record) {
    std::string data;
    TRY(read_file(path_of(folder, name), &data));
    Counts counts = {};
    if (data.size() < sizeof counts || folder.key + digest(data) != name) return damaged(folder, name);
    memcpy(&counts, data.data(), sizeof counts);
    if (counts.tokens <= 0 || counts.tokens > std::ssize(data) || counts.committed < 0 ||
        counts.committed > counts.tokens)
        return damaged(folder, name);
    const size_t pages = ceil_div(counts.tokens, kPageRows),
                 names = pages + !!counts.has_fixed + !!counts.has_logits;
    size_t at = sizeof counts + counts.tokens * sizeof(int32_t);
    if (data.size() != at + names * kNameBytes || data.find_first_not_of("0123456789abcdef", at) != data.npos)
        return damaged(folder, name);

    *record = {std::vector<int32_t>(counts.tokens), counts.committed};
    memcpy(record->tokens.data(), data.data() + sizeof counts, counts.tokens * sizeof(int32_t));
    const auto next_name = [&] { return data.substr(std::exchange(at, at + kNameBytes), kNameBytes); };
    while (record->pages.size() < pages) record->pages.push_back(next_name());
    if (counts.has_fixed) record->fixed = next_name();
    if (counts.has_logits) record->logits = next_name();
    return {};
}

}  // namespace spillway
