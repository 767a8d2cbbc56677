// Telling whether a file has changed, without reading all of it.
#pragma once

#include "base/file.h"

namespace spillway {

// A file cannot be written to or replaced without its stamp changing, even if its size and date are kept.
struct FileStamp {
    int64_t inode = 0, bytes = 0, modified_ns = 0, changed_ns = 0;

    bool operator==(const FileStamp&) const = default;
};

// Zeros if the file cannot be examined.
FileStamp file_stamp(const File& file);
FileStamp file_stamp(const std::string& path);
std::string stamp_text(const FileStamp& stamp);  // a line

// A hash of a few pieces of the file's first `bytes`, which tells other weights from a mere change of owner
// or date.
uint64_t sample_file(const File& file, int64_t bytes);

}  // namespace spillway
