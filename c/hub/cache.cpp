#include "hub/cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "base/file_lock.h"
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

std::string header_path(const CachedModel& model, const std::string& commit, const HubFile& file) {
    return (model.folder + "/headers/" + commit + "/" + file.path).append(kHeaderEnding);
}

std::string blob_home(const CachedModel& model, const HubFile& file) {
    const fs::path path = blob_path(model, file);
    std::error_code is_no_link;
    const fs::path target = fs::read_symlink(path, is_no_link);
    return is_no_link ? path : path.parent_path() / target;
}

std::string stored_path(const CachedModel& model, const std::string& commit, const HubFile& file) {
    std::string linked = snapshot_path(model, commit) + "/" + file.path;
    return path_exists(linked) ? linked : blob_path(model, file);
}

Status try_lock_blob(const CachedModel& model, const HubFile& file, File* lock, bool* is_locked) {
    TRY(make_folders(model.locks_folder));
    TRY(file_open(model.locks_folder + "/" + file.hash + ".lock", O_RDWR | O_CREAT, lock));
    *is_locked = try_lock(*lock);
    return {};
}

// Links to the file's blob from its path in a commit's folder. exFAT and the like have no symbolic links.
static Status try_link(const std::string& link, const HubFile& file, bool* is_linked) {
    TRY(make_folders(fs::path(link).parent_path()));
    std::string target = "../../blobs/" + file.hash;
    for (const char c : file.path)
        if (c == '/') target.insert(0, "../");
    unlink(link.c_str());  // it may dangle
    *is_linked = symlink(target.c_str(), link.c_str()) == 0 || errno == EEXIST;
    return {};
}

Status link_blob(const CachedModel& model, const std::string& commit, const HubFile& file) {
    const std::string link = snapshot_path(model, commit) + "/" + file.path;
    bool is_linked = path_exists(link);
    if (!is_linked) TRY(try_link(link, file, &is_linked));
    return is_linked ? Status{} : rename_file(blob_path(model, file), link);
}

static std::string mark_path(const CachedModel& model, const std::string& commit, const HubFile& file) {
    return model.folder + "/unfinished/" + commit + "/" + file.path;
}

Status mark_unfinished(const CachedModel& model, const std::string& commit, const HubFile& file) {
    bool is_linked = false;
    return try_link(mark_path(model, commit, file), file, &is_linked);
}

void unmark_unfinished(const CachedModel& model, const std::string& commit, const HubFile& file) {
    unlink(mark_path(model, commit, file).c_str());
}

Status set_ref(const CachedModel& model, const std::string& revision, const std::string& commit) {
    if (revision == commit) return {};
    const fs::path path = model.folder + "/refs/" + revision;
    TRY(make_folders(path.parent_path()));
    return write_file(path, commit);
}

static std::vector<fs::path> folder_entries(const fs::path& folder) {
    std::vector<fs::path> paths;
    for (const std::string& name : list_folder(folder)) paths.push_back(folder / name);
    return paths;
}

std::string find_snapshot(const std::string& model_folder, const std::string& revision) {
    std::string ref;
    const Status read = read_text_file(model_folder + "/refs/" + revision, &ref);
    const std::string commit = read.ok() ? ref.substr(0, ref.find('\n')) : revision;
    std::string snapshot = model_folder + "/snapshots/" + commit;
    if (is_commit(commit) && is_folder(snapshot)) return snapshot;
    if (revision != kMainBranch) return "";
    const std::vector<fs::path> all = folder_entries(model_folder + "/snapshots");
    const auto newest = std::max_element(all.begin(), all.end(), [](const fs::path& a, const fs::path& b) {
        std::error_code ignored;
        return fs::last_write_time(a, ignored) < fs::last_write_time(b, ignored);
    });
    return newest == all.end() ? "" : newest->string();
}

std::string find_cached_gguf(const std::string& model_folder, const std::string& revision,
                             const std::string& variant, Match match) {
    std::vector<fs::path> snapshots;
    if (revision == kMainBranch) snapshots = folder_entries(model_folder + "/snapshots");
    snapshots.insert(snapshots.begin(), find_snapshot(model_folder, revision));
    for (const fs::path& snapshot : snapshots) {
        const std::vector<GgufVariant> variants = gguf_variants_in(snapshot);
        const GgufVariant* found = find_variant(variants, variant, match);
        if (found && std::ranges::all_of(found->paths, path_exists)) return found->paths[0];
    }
    return "";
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
    if (path_exists(snapshot + "/model.safetensors")) return true;
    std::string index;
    const Status read = read_file(snapshot + "/model.safetensors.index.json", &index);
    if (!read.ok()) return path_exists(snapshot + "/model-00001-of-00001.safetensors");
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
