#include "hub/drives.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>

#include "hub/blob.h"

namespace spillway {

namespace fs = std::filesystem;

using Drives = std::map<dev_t, int64_t>;  // the bytes that each has left

// Reserves `bytes` on the drive of `folder`, and gives the free space that remains there.
static Status take_room(Drives& drives, const std::string& folder, int64_t bytes, int64_t* left_bytes) {
    struct stat info = {};
    stat(folder.c_str(), &info);
    if (!drives.contains(info.st_dev)) TRY(free_space(folder, &drives[info.st_dev]));
    drives[info.st_dev] -= bytes;
    *left_bytes = drives[info.st_dev];
    return {};
}

static std::string folder_of(const std::string& path) { return fs::path(path).parent_path(); }

Status spread_files(const CachedModel& model, const std::string& commit, std::span<const HubFile> files,
                    std::span<const std::string> folders) {
    std::map<std::string, int64_t> held_bytes;  // by the model's folder on each drive
    for (const std::string& folder : folders) {
        std::error_code ignored;
        const std::string home =
            fs::absolute(folder, ignored).lexically_normal() / fs::path(model.folder).filename();
        TRY(make_folders(home));
        held_bytes[home] = 0;
    }
    Drives drives;
    int64_t left_bytes = 0;
    std::vector<const HubFile*> unplaced;
    for (const HubFile& file : files) {
        const std::string home = blob_home(model, file);
        const int64_t bytes = path_exists(stored_path(model, commit, file)) ? 0 : missing_bytes(home, file);
        if (bytes == file.bytes) unplaced.push_back(&file);
        if (bytes == file.bytes || !held_bytes.contains(folder_of(home))) continue;
        held_bytes[folder_of(home)] += file.bytes;
        TRY(take_room(drives, folder_of(home), bytes, &left_bytes));
    }
    for (const HubFile* file : unplaced) {
        std::vector<std::tuple<bool, int64_t, std::string>> choices;  // full, the bytes held, and the folder
        for (const auto& [home, bytes] : held_bytes) {
            TRY(take_room(drives, home, 0, &left_bytes));
            choices.emplace_back(left_bytes < file->bytes, bytes, home);
        }
        const std::string home = std::get<std::string>(std::ranges::min(choices));
        held_bytes[home] += file->bytes;
        TRY(take_room(drives, home, file->bytes, &left_bytes));
        const std::string link = blob_path(model, *file), target = home + "/" + file->hash;
        unlink(link.c_str());  // if it is there, it leads nowhere
        const int linked = symlink(target.c_str(), link.c_str());
        if (linked != 0) return fail("cannot link %s to %s: %s", link.c_str(), home.c_str(), strerror(errno));
    }
    return {};
}

Status check_drives(const CachedModel& model, const std::string& commit, std::span<const HubFile> files,
                    int64_t* need_bytes) {
    std::map<std::string, int64_t> folder_bytes;
    for (const HubFile& file : files) {
        const std::string home = blob_home(model, file);
        if (!path_exists(stored_path(model, commit, file)))
            folder_bytes[folder_of(home)] += missing_bytes(home, file);
    }
    Drives drives;
    *need_bytes = 0;
    for (const auto& [folder, bytes] : folder_bytes) {
        if (!is_folder(folder))
            return fail(
                "some shards belong in %s, which is missing; mount its drive, or pull again with --to",
                folder.c_str());
        int64_t left_bytes = 0;
        TRY(take_room(drives, folder, bytes, &left_bytes));
        if (left_bytes < 0)
            return fail(
                "%s has %s free, but %s are needed; make room, set HF_HUB_CACHE to a folder on a larger "
                "drive, or spread the shards with `pull --to`",
                folder.c_str(), human_bytes(left_bytes + bytes).c_str(), human_bytes(bytes).c_str());
        *need_bytes += bytes;
    }
    return {};
}

}  // namespace spillway
