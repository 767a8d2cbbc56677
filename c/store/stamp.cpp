#include "store/stamp.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/random.h"

namespace spillway {

static FileStamp stamp_of(const struct stat& info) {
    const auto nanoseconds = [](const timespec& time) {
        return int64_t(uint64_t(time.tv_sec) * 1'000'000'000 + uint64_t(time.tv_nsec));
    };
    return {int64_t(info.st_ino), info.st_size, nanoseconds(info.st_mtim), nanoseconds(info.st_ctim)};
}

FileStamp file_stamp(const File& file) {
    struct stat info;
    return fstat(file.fd, &info) == 0 ? stamp_of(info) : FileStamp{};
}

FileStamp file_stamp(const std::string& path) {
    struct stat info;
    return stat(path.c_str(), &info) == 0 ? stamp_of(info) : FileStamp{};
}

std::string stamp_text(const FileStamp& stamp) {
    return strf("%ld %ld %ld %ld\n", stamp.inode, stamp.bytes, stamp.modified_ns, stamp.changed_ns);
}

uint64_t sample_file(const File& file, int64_t bytes) {
    constexpr int64_t kPieces = 8;
    uint64_t hash = 0;
    for (int64_t piece = 1; piece <= kPieces; piece++) {
        uint64_t words[32] = {};
        const int64_t end = bytes / kPieces * piece, length = std::min<int64_t>(end, sizeof words);
        hash = random_bits(hash, uint64_t(pread(file.fd, words, size_t(length), end - length)));
        for (const uint64_t word : words) hash = random_bits(hash, word);
    }
    return hash;
}

}  // namespace spillway
