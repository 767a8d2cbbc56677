#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

namespace spillway {

static Status cannot(const char* verb, const std::string& path) {
    return fail("cannot %s %s: %s", verb, path.c_str(), strerror(errno));
}

File& File::operator=(File&& other) noexcept {
    std::swap(fd, other.fd);
    std::swap(path, other.path);
    return *this;
}

File::~File() {
    if (fd >= 0) close(fd);
}

Status file_open(const std::string& path, int flags, File* file) {
    File opened;
    opened.path = path;
    opened.fd = open(path.c_str(), flags | O_CLOEXEC, 0666);
    if (opened.fd < 0) return cannot("open", path);
    *file = std::move(opened);
    return {};
}

Status file_size(const File& file, int64_t* bytes) {
    struct stat info;
    if (fstat(file.fd, &info) != 0) return cannot("read", file.path);
    *bytes = info.st_size;
    return {};
}

Status file_read_at(const File& file, int64_t offset_bytes, int64_t bytes, std::string* data) {
    data->resize(size_t(bytes));
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got = pread(file.fd, data->data() + done, size_t(bytes - done), offset_bytes + done);
        if (got == 0)
            return fail("%s ends at byte %ld, before its data does", file.path.c_str(), offset_bytes + done);
        if (got < 0 && errno != EINTR) return cannot("read", file.path);
        done += std::max<ssize_t>(got, 0);
    }
    return {};
}

Status file_write_at(const File& file, int64_t offset_bytes, std::string_view data) {
    while (!data.empty()) {
        const ssize_t written = pwrite(file.fd, data.data(), data.size(), offset_bytes);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return cannot("write", file.path);
        data.remove_prefix(size_t(written));
        offset_bytes += written;
    }
    return {};
}

static Status check_size(const std::string& name, int64_t bytes) {
    if (bytes <= kMaxReadBytes) return {};
    return fail("%s is over the limit of %s", name.c_str(), human_bytes(kMaxReadBytes).c_str());
}

Status file_read_to_end(int fd, const std::string& name, std::string* data) {
    data->clear();
    if (struct stat info; fstat(fd, &info) == 0 && S_ISREG(info.st_mode)) {
        TRY(check_size(name, info.st_size));
        data->reserve(size_t(info.st_size));
    }
    char buffer[1 << 16];
    while (const ssize_t got = read(fd, buffer, sizeof buffer)) {
        if (got < 0) return errno == EINTR ? cancelled() : cannot("read", name);
        TRY(check_size(name, std::ssize(*data) + got));
        data->append(buffer, size_t(got));
    }
    return {};
}

Status read_file(const std::string& path, std::string* data) {
    File file;
    TRY(file_open(path, O_RDONLY, &file));
    return file_read_to_end(file.fd, path, data);
}

Status write_file(const std::string& path, std::string_view data) {
    return replace_file(path, [&](const File& file) { return file_write_at(file, 0, data); });
}

Status replace_file(const std::string& path, const std::function<Status(const File&)>& write) {
    File file;
    // Renaming over a device, such as /dev/null, would replace the device itself.
    if (struct stat info; stat(path.c_str(), &info) == 0 && !S_ISREG(info.st_mode)) {
        TRY(file_open(path, O_WRONLY, &file));
        return write(file);
    }
    std::error_code is_new;  // a symbolic link is kept, and its target is replaced
    std::string target = std::filesystem::canonical(path, is_new);
    if (is_new) target = path;
    if (!file_open(strf("%s.%d.tmp", target.c_str(), getpid()), O_WRONLY | O_CREAT | O_TRUNC, &file).ok())
        return cannot("write", path);
    Status status = write(file);
    if (status.ok()) status = rename_file(file.path, target);
    if (!status.ok()) unlink(file.path.c_str());
    return status;
}

Status rename_file(const std::string& from, const std::string& to) {
    return rename(from.c_str(), to.c_str()) == 0 ? Status{} : cannot("write", to);
}

Status make_folders(const std::string& path) {
    std::error_code error;
    std::filesystem::create_directories(path, error);
    return error ? fail("cannot create %s: %s", path.c_str(), error.message().c_str()) : Status{};
}

Status make_private_folder(const std::string& path) {
    if (is_folder(path)) return {};  // it may be someone else's, such as one that a link leads to
    TRY(make_folders(path));
    return chmod(path.c_str(), 0700) == 0 ? Status{} : cannot("protect", path);
}

std::vector<std::string> list_folder(const std::string& path) {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(path, error), end; entry != end; entry.increment(error))
        names.push_back(entry->path().filename());
    return names;
}

Status free_space(const std::string& folder, int64_t* bytes) {
    struct statvfs info;
    if (statvfs(folder.c_str(), &info) != 0) return cannot("read", folder);
    *bytes = int64_t(info.f_bavail * info.f_frsize);
    return {};
}

Status check_space(const std::string& folder, int64_t need_bytes) {
    int64_t free_bytes = 0;
    TRY(free_space(folder, &free_bytes));
    if (need_bytes <= free_bytes) return {};
    return fail("%s has %s free, but %s are needed", folder.c_str(), human_bytes(free_bytes).c_str(),
                human_bytes(need_bytes).c_str());
}

bool path_exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

bool is_folder(const std::string& path) {
    struct stat info;
    return stat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode);
}

std::string human_bytes(int64_t bytes) {
    auto value = double(bytes);
    for (const char* unit : {"B", "kB", "MB", "GB"}) {
        if (value < 999.5) return strf("%.3g %s", value, unit);
        value /= 1000;
    }
    return strf("%.3g TB", value);
}

}  // namespace spillway
