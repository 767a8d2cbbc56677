#include "engine/prefix_files.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/os.h"

namespace spillway {

// The version is part of the key, so that another version's records are never read, and age out.
constexpr std::string_view kVersion = "spillway prefix 2\n";
// Our files are NAME.spillway-state, or KEY-NAME.spillway-state for records, then .PID.tmp while unfinished.
constexpr std::string_view kEnding = ".spillway-state";
constexpr size_t kNameDigits = 2 * sizeof(Digest), kKeyDigits = 16;
constexpr int64_t kFileBlockBytes = 4096;
constexpr double kRecountSeconds = 60;  // other processes write here too

namespace {

struct Entry {
    std::pair<int64_t, int64_t> used;  // seconds and nanoseconds
    std::string file;
    int64_t bytes;
};

}  // namespace

template <class Plain>
static std::string_view raw(const Plain& value) {
    static_assert(std::has_unique_object_representations_v<Plain>);
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

static Digest digest(std::string_view bytes) {
    uint8_t hash[SHA256_DIGEST_LENGTH];
    SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), hash);
    Digest half;
    memcpy(half.data(), hash, half.size());
    return half;
}

static Digest extend_hash(const Digest& before, std::span<const int32_t> tokens) {
    std::string bytes(raw(before));
    return digest(bytes.append(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()));
}

std::vector<Digest> block_hashes(std::span<const int32_t> tokens) {
    std::vector<Digest> hashes(1);
    for (; std::ssize(tokens) >= kMatchBlockTokens; tokens = tokens.subspan(kMatchBlockTokens))
        hashes.push_back(extend_hash(hashes.back(), tokens.first(kMatchBlockTokens)));
    return hashes;
}

Digest prefix_hash(std::span<const Digest> blocks, std::span<const int32_t> tokens) {
    return extend_hash(blocks[tokens.size() / kMatchBlockTokens],
                       tokens.last(tokens.size() % kMatchBlockTokens));
}

// ---- Names

static std::string hex(const Digest& name) {
    std::string digits;
    for (const uint8_t byte : name) digits += strf("%02x", byte);
    return digits;
}

static bool is_hex(std::string_view text, size_t digits) {
    return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

static std::string_view without_key(std::string_view file) {
    return file.find('-') == kKeyDigits && is_hex(file.substr(0, kKeyDigits), kKeyDigits)
               ? file.substr(kKeyDigits + 1)
               : file;
}

static bool is_ours(std::string_view file) {
    file = without_key(file);
    if (!is_hex(file.substr(0, kNameDigits), kNameDigits)) return false;
    const std::string_view ending = file.substr(kNameDigits);
    return ending == kEnding || (ending.starts_with(kEnding) && ending.ends_with(".tmp"));
}

// Of a file that is ours.
static Digest name_of(std::string_view file) {
    Digest name;
    const std::string digits(without_key(file).substr(0, kNameDigits));
    OPENSSL_hexstr2buf_ex(name.data(), name.size(), nullptr, digits.c_str(), '\0');
    return name;
}

static std::string block_path(const PrefixFolder& folder, const Digest& name) {
    return (folder.path + '/' + hex(name)).append(kEnding);
}

static std::string record_path(const PrefixFolder& folder, const Digest& name) {
    return (folder.path + '/' + folder.key + hex(name)).append(kEnding);
}

// ---- Eviction

// Sets the time explicitly, since the kernel's own timestamps are too coarse to keep the order of uses.
static bool touch(const std::string& path) {
    timespec times[2];
    clock_gettime(CLOCK_REALTIME, &times[0]);
    times[1] = times[0];
    return utimensat(AT_FDCWD, path.c_str(), times, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool touch(PrefixFolder& folder, const std::string& path, const Digest& name) {
    const bool is_there = touch(path);
    if (!is_there) folder.lost.push_back(name);
    return is_there;
}

bool touch_block(PrefixFolder& folder, const Digest& name) {
    return touch(folder, block_path(folder, name), name);
}

bool touch_record(PrefixFolder& folder, const Digest& name) {
    return touch(folder, record_path(folder, name), name);
}

void drop_record(const PrefixFolder& folder, const Digest& name) {
    unlink(record_path(folder, name).c_str());
}

// The oldest first. What a killed process left half written is among them.
static std::vector<Entry> count_files(PrefixFolder& folder) {
    std::vector<Entry> entries;
    folder.used_bytes = 0;
    folder.counted_seconds = now_seconds();
    for (std::string& file : list_folder(folder.path)) {
        struct stat info;
        if (!is_ours(file) || lstat((folder.path + '/' + file).c_str(), &info) != 0 || !S_ISREG(info.st_mode))
            continue;
        entries.push_back({{info.st_mtim.tv_sec, info.st_mtim.tv_nsec},
                           std::move(file),
                           round_up(info.st_size, kFileBlockBytes)});
        folder.used_bytes += entries.back().bytes;
    }
    std::ranges::sort(entries, {}, &Entry::used);
    return entries;
}

// Our files never take more than they leave free.
static Status find_limit(const PrefixFolder& folder, int64_t* limit_bytes) {
    int64_t free_bytes = 0;
    TRY(free_space(folder.path, &free_bytes));
    *limit_bytes = std::min(folder.max_bytes, (free_bytes + folder.used_bytes) / 2);
    return {};
}

Status check_room(const PrefixFolder& folder, int64_t bytes) {
    int64_t limit_bytes = 0;
    TRY(make_private_folder(folder.path));  // it may have been deleted meanwhile
    TRY(find_limit(folder, &limit_bytes));
    if (bytes <= limit_bytes / 10 * 9) return {};
    return fail("it takes %s, and --prefix-disk and the free space of %s allow %s",
                human_bytes(bytes).c_str(), folder.path.c_str(), human_bytes(limit_bytes).c_str());
}

// It frees a tenth more than it must, so that counting is rare.
static Status make_room(PrefixFolder& folder, int64_t bytes) {
    int64_t limit_bytes = 0;
    const auto fits = [&](int64_t more_bytes) { return folder.used_bytes + more_bytes <= limit_bytes; };
    TRY(find_limit(folder, &limit_bytes));
    if (fits(bytes) && now_seconds() - folder.counted_seconds < kRecountSeconds) return {};
    const std::vector<Entry> entries = count_files(folder);
    TRY(find_limit(folder, &limit_bytes));
    if (fits(bytes)) return {};

    for (const Entry& entry : entries) {
        if (fits(bytes + limit_bytes / 10)) break;
        unlink((folder.path + '/' + entry.file).c_str());
        folder.lost.push_back(name_of(entry.file));
        folder.used_bytes -= entry.bytes;
    }
    return fits(bytes) ? Status{} : fail("%s has too little free space", folder.path.c_str());
}

// Records of version 1 hold their prompts' token ids, and end in the names of their blocks. Only a file that
// is named after its own hash is taken for one.
static void delete_version_1(const std::string& path) {
    constexpr size_t kDigits = 2 * SHA256_DIGEST_LENGTH;
    const auto path_of = [&](const std::string& file) { return path + '/' + file; };
    for (const std::string& file : list_folder(path)) {
        const std::string_view name = without_key(file);
        std::string data;
        if (name.size() == file.size() || !is_hex(name, kDigits)) continue;
        const Status read = read_file(path_of(file), &data);
        if (!read.ok() || !name.starts_with(hex(digest(data)))) continue;
        for (size_t end = data.size(); end > kDigits && is_hex(data.substr(end - kDigits, kDigits), kDigits);
             end -= kDigits)
            unlink(path_of(data.substr(end - kDigits, kDigits)).c_str());
        unlink(path_of(file).c_str());
    }
}

Status prefix_folder_open(const std::string& path, int64_t max_bytes, std::string_view identity,
                          PrefixFolder* folder, std::vector<Digest>* records) {
    TRY(make_private_folder(path));
    delete_version_1(path);
    *folder = {path, hex(digest(std::string(kVersion).append(identity))).substr(0, kKeyDigits) + '-',
               max_bytes};
    for (const Entry& entry : count_files(*folder))
        if (entry.file.starts_with(folder->key) && entry.file.ends_with(kEnding))
            records->push_back(name_of(entry.file));
    return make_room(*folder, 0);
}

// ---- Writing and reading

static Status fill_file(const File& file, std::string_view header, std::string_view data) {
    fchmod(file.fd, 0600);
    TRY(file_write_at(file, 0, header));
    TRY(file_write_at(file, std::ssize(header), data));
    if (data.size() < 1 << 20) return {};
    fdatasync(file.fd);  // left in the page cache, large files would push out the weights
    posix_fadvise(file.fd, 0, 0, POSIX_FADV_DONTNEED);
    return {};
}

static Status write_new(PrefixFolder& folder, const std::string& path, std::string_view header,
                        std::string_view data) {
    const int64_t bytes = std::ssize(header) + std::ssize(data),
                  disk_bytes = round_up(bytes, kFileBlockBytes);
    struct stat info;
    const bool is_there = lstat(path.c_str(), &info) == 0 && info.st_size == bytes;
    if (!is_there) {
        TRY(make_room(folder, disk_bytes));
        folder.used_bytes += disk_bytes;
        TRY(replace_file(path, [&](const File& file) { return fill_file(file, header, data); }));
    }
    touch(path);
    return {};
}

Status write_block(PrefixFolder& folder, BlockHeader& header, std::string_view data, Digest* name) {
    header.data = digest(data);
    *name = digest(raw(header));
    TRY(write_new(folder, block_path(folder, *name), raw(header), data));
    std::erase(folder.lost, *name);
    return {};
}

Status write_record(PrefixFolder& folder, const Record& record, Digest* name) {
    *name = digest(raw(record));
    TRY(write_new(folder, record_path(folder, *name), raw(record), {}));
    std::erase(folder.lost, *name);
    return {};
}

static Status damaged(PrefixFolder& folder, const std::string& path, const Digest& name) {
    unlink(path.c_str());
    folder.lost.push_back(name);
    return fail("%s is damaged", path.c_str());
}

// Reads the part that the file is named after.
template <class Plain>
static Status read_start(PrefixFolder& folder, const std::string& path, const Digest& name, File* file,
                         Plain* start) {
    Status opened = file_open(path, O_RDONLY, file);
    if (!opened.ok()) {
        folder.lost.push_back(name);
        return opened;
    }
    const ssize_t got = pread(file->fd, start, sizeof *start, 0);
    return got == sizeof *start && digest(raw(*start)) == name ? Status{} : damaged(folder, path, name);
}

Status read_header(PrefixFolder& folder, const Digest& name, BlockHeader* header) {
    File file;
    return read_start(folder, block_path(folder, name), name, &file, header);
}

Status read_block(PrefixFolder& folder, const Digest& name, std::span<char> data) {
    File file;
    BlockHeader header;
    TRY(read_start(folder, block_path(folder, name), name, &file, &header));
    for (size_t done = 0; done < data.size();) {
        const ssize_t got = pread(file.fd, &data[done], data.size() - done, off_t(sizeof header + done));
        if (got <= 0) return damaged(folder, file.path, name);
        done += size_t(got);
    }
    if (digest({data.data(), data.size()}) != header.data) return damaged(folder, file.path, name);
    posix_fadvise(file.fd, 0, 0, POSIX_FADV_DONTNEED);
    return {};
}

Status read_record(PrefixFolder& folder, const Digest& name, Record* record) {
    File file;
    TRY(read_start(folder, record_path(folder, name), name, &file, record));
    const bool is_possible = record->length > 0 && record->length <= INT32_MAX && record->committed >= 0 &&
                             record->committed <= record->length;
    return is_possible ? Status{} : damaged(folder, file.path, name);
}

}  // namespace spillway
