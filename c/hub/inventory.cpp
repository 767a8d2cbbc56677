#include "hub/inventory.h"

#include <fcntl.h>
#include <strings.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "base/file_lock.h"

namespace spillway {

namespace fs = std::filesystem;

// Adds the file, and what it leads to within the repository. A blob's unfinished parts lie beside it. A blob
// on another drive has the blob's name; under any other name it is a file of the user's, which stays.
static void add_file(StoredModel& model, const fs::path& folder, const fs::path& path) {
    struct stat info = {};
    if (lstat(path.c_str(), &info) != 0 || S_ISDIR(info.st_mode) ||
        std::ranges::count(model.files, path.string()) > 0)
        return;
    model.files.push_back(path);
    if (S_ISREG(info.st_mode)) model.bytes += std::min(info.st_size, 512 * info.st_blocks);
    if (!S_ISLNK(info.st_mode)) return;
    std::error_code ignored;
    const fs::path target = (path.parent_path() / fs::read_symlink(path, ignored)).lexically_normal();
    const bool is_moved_blob = path.parent_path() == folder / "blobs" &&
                               target.filename() == path.filename() &&
                               target.parent_path().filename() == folder.filename();
    if (target.parent_path() != folder / "blobs" && !is_moved_blob) return;
    for (const std::string& name : list_folder(target.parent_path()))
        if (name == target.filename() || fs::path(name).stem() == target.filename())
            add_file(model, folder, target.parent_path() / name);
}

static fs::path folder_of(const std::string& cache_folder, const std::string& hub_id) {
    return fs::path(cached_model(cache_folder, hub_id).folder).lexically_normal();
}

static StoredModel repository(const std::string& cache_folder, const std::string& hub_id) {
    const fs::path folder = folder_of(cache_folder, hub_id);
    StoredModel model = {hub_id, "", find_snapshot(folder)};
    model.is_whole = !model.path.empty() && has_weights(model.path);
    std::error_code error;
    for (fs::recursive_directory_iterator entry(folder, error); !error && entry != end(entry);
         entry.increment(error))
        add_file(model, folder, entry->path());
    return model;
}

// The GGUF variants in all snapshots of the repository, and those whose download has only begun.
static std::vector<StoredModel> variants_of(const std::string& cache_folder, const std::string& hub_id) {
    const fs::path folder = folder_of(cache_folder, hub_id);
    std::vector<StoredModel> models;
    std::vector<fs::path> commits;
    for (const char* kind : {"snapshots", "unfinished"})
        for (const std::string& commit : list_folder(folder / kind))
            commits.push_back(folder / kind / commit);
    for (const fs::path& commit : commits) {
        for (const GgufVariant& variant : gguf_variants_in(commit)) {
            const auto known = std::ranges::find(models, variant.name, &StoredModel::variant);
            StoredModel& model =
                known != models.end()
                    ? *known
                    : models.emplace_back(StoredModel{hub_id, variant.name, variant.paths[0]});
            model.is_whole |= std::ranges::all_of(variant.paths, path_exists);
            for (const std::string& path : variant.paths) add_file(model, folder, path);
        }
    }
    return models;
}

std::vector<StoredModel> stored_models(const std::string& cache_folder) {
    constexpr std::string_view kPrefix = "models--";
    std::vector<std::string> names = list_folder(cache_folder);
    std::ranges::sort(names);
    std::vector<StoredModel> models;
    for (const std::string& name : names) {
        if (!name.starts_with(kPrefix)) continue;
        std::string hub_id = name.substr(kPrefix.size());
        if (const size_t at = hub_id.find("--"); at != hub_id.npos) hub_id.replace(at, 2, "/");
        const std::vector<StoredModel> variants = variants_of(cache_folder, hub_id);
        StoredModel whole = repository(cache_folder, hub_id);
        if (variants.empty() || whole.is_whole) models.push_back(std::move(whole));
        models.insert(models.end(), variants.begin(), variants.end());
    }
    return models;
}

Status find_stored_model(const std::string& cache_folder, const std::string& name, StoredModel* model) {
    const size_t colon = name.find(':');
    for (const StoredModel& stored : stored_models(cache_folder)) {
        if (stored.hub_id != name.substr(0, colon)) continue;
        const bool is_variant = colon != name.npos;
        if (is_variant &&
            (stored.variant.empty() || strcasecmp(stored.variant.c_str(), &name[colon + 1]) != 0))
            continue;
        *model = is_variant ? stored : repository(cache_folder, stored.hub_id);
        return {};
    }
    return fail("%s is not downloaded; `spillway list` shows what is", name.c_str());
}

Status remove_stored_model(const std::string& cache_folder, const StoredModel& model) {
    const CachedModel cached = cached_model(cache_folder, model.hub_id);
    for (const std::string& name : list_folder(cached.locks_folder)) {
        File lock;
        TRY(file_open(cached.locks_folder + '/' + name, O_RDONLY, &lock));
        const bool is_free = try_lock(lock);
        if (!is_free) return fail("%s is being downloaded; stop that first", model.hub_id.c_str());
    }
    // What a link leads to goes before the link, so that a removal that fails can be repeated.
    std::error_code error;
    for (auto file = model.files.rbegin(); file != model.files.rend(); ++file) {
        fs::remove(*file, error);
        if (error) return fail("cannot remove %s: %s", file->c_str(), error.message().c_str());
    }
    if (model.variant.empty()) fs::remove_all(cached.folder, error);
    return error ? fail("cannot remove %s: %s", cached.folder.c_str(), error.message().c_str()) : Status{};
}

}  // namespace spillway
