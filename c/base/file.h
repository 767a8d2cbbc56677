// Files and folders. Every failure names the path and the system's reason.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"

namespace spillway {

constexpr int64_t kMaxReadBytes = 500'000'000;  // of a file that is read whole; Kimi K3's index takes 60 MB

struct File {  // owns a descriptor
    int fd = -1;
    std::string path;

    File() = default;
    File(File&& other) noexcept : fd(std::exchange(other.fd, -1)), path(std::move(other.path)) {}
    File& operator=(File&& other) noexcept;
    ~File();
};

// `flags` are those of open(2).
Status file_open(const std::string& path, int flags, File* file);
Status file_size(const File& file, int64_t* bytes);
// Fails if the file ends early.
Status file_read_at(const File& file, int64_t offset_bytes, int64_t bytes, std::string* data);
Status file_write_at(const File& file, int64_t offset_bytes, std::string_view data);
Status file_read_to_end(int fd, const std::string& name, std::string* data);

Status read_file(const std::string& path, std::string* data);
// Both write beside `path` and rename, so that a failure leaves the old file whole.
Status write_file(const std::string& path, std::string_view data);
Status replace_file(const std::string& path, const std::function<Status(const File&)>& write);
Status rename_file(const std::string& from, const std::string& to);
Status make_folders(const std::string& path);
// As make_folders, but only the user may enter the last one.
Status make_private_folder(const std::string& path);
// The names in a folder, in no order; none if it cannot be read.
std::vector<std::string> list_folder(const std::string& path);
Status free_space(const std::string& folder, int64_t* bytes);
// Fails, with both figures, unless the filesystem of `folder` has room for `need_bytes`.
Status check_space(const std::string& folder, int64_t need_bytes);

bool path_exists(const std::string& path);  // follows symlinks
bool is_folder(const std::string& path);

// "3.42 GB", in powers of 1000.
std::string human_bytes(int64_t bytes);

}  // namespace spillway
