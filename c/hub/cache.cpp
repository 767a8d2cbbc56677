#include "hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "base/text_file.h"

namespace spillway {

namespace fs = std::filesystem;

CachedModel cached_model(const std::string& cache_folder, const std::string& hub_id) {
    std::string name = "models--" + hub_id;
    if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
    return {cache_folder + "/" + name, cache_folder + "/.locks/" + name};
}

std::string blob_path(const CachedModel& model, const HubFile& file) {
    return model.folder + "/blobs/" + file.hash;
}

std::string snapshot_path(const CachedModel& model, const std::string& commit) {
    return model.folder + "/snapshots/" + commit;
}

Status lock_blob(const CachedModel& model, const HubFile& file, const Monitor& monitor, File* lock) {
    TRY(make_folders(model.locks_folder));
    TRY(file_open(model.locks_folder + "/" + file.hash + ".lock", O_RDWR | O_CREAT, lock));
    // Any other error is from a filesystem without locks, where going on is the best we can do.
    for (int waits = 0; flock(lock->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; waits++) {
        if (waits == 0) notice(monitor, "Waiting for another process that is downloading " + file.path);
        TRY(pause_for(0.1, monitor));
    }
    return {};
}

Status link_blob(const CachedModel& model, const std::string& commit, const HubFile& file) {
    const std::string link = snapshot_path(model, commit) + "/" + file.path;
    if (path_exists(link)) return {};
    TRY(make_folders(fs::path(link).parent_path()));
    std::string target = "../../blobs/" + file.hash;
    for (const char c : file.path)
        if (c == '/') target.insert(0, "../");
    unlink(link.c_str());  // it may dangle
    if (symlink(target.c_str(), link.c_str()) == 0 || errno == EEXIST) return {};
    return rename_file(blob_path(model, file), link);  // exFAT and the like have no links
}

Status set_main(const CachedModel& model, const std::string& commit) {
    TRY(make_folders(model.folder + "/refs"));
    return write_file(model.folder + "/refs/main", commit);
}

static std::vector<fs::path> folder_entries(const fs::path& folder) {
    std::vector<fs::path> paths;
    for (const std::string& name : list_folder(folder)) paths.push_back(folder / name);
    return paths;
}

std::string find_snapshot(const std::string& model_folder) {
    std::string commit;
    if (read_text_file(model_folder + "/refs/main", &commit).ok()) {
        commit = commit.substr(0, commit.find('\n'));
        std::string snapshot = model_folder + "/snapshots/" + commit;
        if (is_commit(commit) && is_folder(snapshot)) return snapshot;
    }
    const std::vector<fs::path> all = folder_entries(model_folder + "/snapshots");
    const auto newest = std::max_element(all.begin(), all.end(), [](const fs::path& a, const fs::path& b) {
        std::error_code ignored;
        return fs::last_write_time(a, ignored) < fs::last_write_time(b, ignored);
    });
    return newest == all.end() ? "" : newest->string();
}

// Our downloads link config.json after the other small files, and a repair leaves a link dangling
// until it is done.
bool has_small_files(const std::string& snapshot) {
    for (const fs::path& entry : folder_entries(snapshot))
        if (!path_exists(entry) && entry.extension() != ".safetensors") return false;
    const auto has = [&](const char* name) { return path_exists(snapshot + "/" + name); };
    return has("config.json") && (has("tokenizer.json") || has("tiktoken.model") || has("tokenizer.model"));
}

// Searches the index for shard names: parsing its half a million entries would slow every start.
bool has_weights(const std::string& snapshot) {
    std::string index;
    if (!read_file(snapshot + "/model.safetensors.index.json", &index).ok())
        return path_exists(snapshot + "/model.safetensors") ||
               path_exists(snapshot + "/model-00001-of-00001.safetensors");
    constexpr std::string_view kEnding = ".safetensors\"";
    std::vector<std::string_view> found;
    for (size_t at = index.find(kEnding); at != std::string::npos; at = index.find(kEnding, at + 1)) {
        const size_t start = index.rfind('"', at) + 1;
        const std::string_view shard(index.data() + start, at + kEnding.size() - 1 - start);
        if (std::find(found.rbegin(), found.rend(), shard) != found.rend()) continue;
        if (!path_exists(snapshot + "/" + std::string(shard))) return false;
        found.push_back(shard);
    }
    return !found.empty();
}

}  // namespace spillway
