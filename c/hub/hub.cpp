#include "hub/hub.h"

#include <unistd.h>

#include <algorithm>

#include "base/text_file.h"
#include "hub/blob.h"
#include "hub/cache.h"

namespace spillway {

namespace {

// Hashing a terabyte takes many minutes, so a download that only fills gaps trusts sizes.
enum class Trust { sizes, hashes };

struct Pull {
    Http http;
    std::string hub_id;
    CachedModel model = cached_model(http.settings.cache_folder, hub_id);
    Listing listing{};
};

}  // namespace

static bool is_name(std::string_view name) {
    const auto is_inner = [](unsigned char c) { return c < 128 && (isalnum(c) || c == '_'); };
    return !name.empty() && is_inner(name.front()) && is_inner(name.back()) &&
           std::all_of(name.begin(), name.end(),
                       [&](char c) { return is_inner(c) || c == '-' || c == '.'; }) &&
           name.find("--") == std::string_view::npos;  // it would blur the cache folder's name
}

static bool is_hub_id(std::string_view id) {
    const size_t slash = id.find('/');
    return slash != std::string_view::npos && is_name(id.substr(0, slash)) && is_name(id.substr(slash + 1));
}

static int64_t total_bytes(const std::vector<HubFile>& files) {
    int64_t bytes = 0;
    for (const HubFile& file : files) bytes += file.bytes;
    return bytes;
}

// Where the cache has the file, or else where it will. A cache without links has no blobs.
static std::string stored_path(const Pull& p, const HubFile& file) {
    std::string linked = snapshot_path(p.model, p.listing.commit) + "/" + file.path;
    return path_exists(linked) ? linked : blob_path(p.model, file);
}

static Status drop_damaged(const Pull& p, const std::vector<HubFile>& files, Trust trust) {
    std::vector<HubFile> stored = files;
    std::erase_if(stored, [&](const HubFile& file) { return !path_exists(stored_path(p, file)); });
    Tally tally{p.http.monitor, "Checking", total_bytes(stored)};
    for (const HubFile& file : stored) {
        const std::string path = stored_path(p, file);
        bool intact = size_on_disk(path) == file.bytes;
        if (intact && trust == Trust::hashes) TRY(blob_check(path, file, tally, &intact));
        tally.earlier_bytes += file.bytes;
        progress(tally.monitor, tally.task, tally.earlier_bytes, tally.total_bytes, Unit::bytes);
        if (intact) continue;
        notice(p.http.monitor, file.path + " is damaged in the cache; fetching it again");
        unlink(blob_path(p.model, file).c_str());
        if (path_exists(path) && unlink(path.c_str()) != 0) return fail("cannot remove %s", path.c_str());
    }
    return {};
}

static Status announce(const Pull& p, const std::vector<HubFile>& files, Fetch fetch) {
    int64_t need_bytes = 0;
    for (const HubFile& file : files)
        if (!path_exists(stored_path(p, file)))
            need_bytes += blob_missing_bytes(blob_path(p.model, file), file);
    const std::string& cache = p.http.settings.cache_folder;
    TRY(make_folders(cache));
    const Status room = check_space(is_folder(p.model.folder) ? p.model.folder : cache, need_bytes);
    if (!room.ok())
        return fail("%s for %s; make room, or set HF_HUB_CACHE to a folder on a larger drive",
                    room.message.c_str(), p.hub_id.c_str());
    if (need_bytes == 0 || fetch == Fetch::no_weights) return {};
    std::string size = human_bytes(total_bytes(files));
    if (need_bytes < total_bytes(files)) size = human_bytes(need_bytes) + " left of " + size;
    notice(p.http.monitor, strf("Downloading %s (%s) to %s", p.hub_id.c_str(), size.c_str(), cache.c_str()));
    return {};
}

static Status fetch_files(Pull& p, const std::vector<HubFile>& files) {
    const std::string address =
        p.http.settings.endpoint + "/" + p.hub_id + "/resolve/" + p.listing.commit + "/";
    Tally tally{p.http.monitor, "Downloading", total_bytes(files)};
    TRY(make_folders(p.model.folder + "/blobs"));
    for (const HubFile& file : files) {
        File lock;
        if (!path_exists(stored_path(p, file))) TRY(lock_blob(p.model, file, p.http.monitor, &lock));
        if (!path_exists(stored_path(p, file)))  // whoever held the lock may have fetched it
            TRY(blob_download(p.http, address + url_path(file.path), blob_path(p.model, file), file, tally));
        TRY(link_blob(p.model, p.listing.commit, file));
        tally.earlier_bytes += file.bytes;
    }
    progress(tally.monitor, tally.task, tally.total_bytes, tally.total_bytes, Unit::bytes);
    return {};
}

static Status list(Pull& p) {
    if (p.http.settings.cache_folder.empty()) return fail("there is no cache folder; set HOME or HF_HOME");
    if (p.http.settings.offline) return fail("HF_HUB_OFFLINE forbids downloading %s", p.hub_id.c_str());
    return fetch_listing(p.http, p.hub_id, &p.listing);
}

static Status download(Pull& p, Fetch fetch, Trust trust, std::string* folder) {
    const std::string snapshot = snapshot_path(p.model, p.listing.commit);
    std::vector<HubFile> files = p.listing.small_files;
    if (fetch == Fetch::everything) {
        if (p.listing.weights.empty()) return fail("%s has no safetensors weights", p.hub_id.c_str());
        files.insert(files.end(), p.listing.weights.begin(), p.listing.weights.end());
    }
    TRY(drop_damaged(p, files, trust));
    TRY(announce(p, files, fetch));
    const std::string in_use = find_snapshot(p.model.folder);
    TRY(fetch_files(p, p.listing.small_files));
    if (fetch == Fetch::everything) {
        if (p.http.settings.vet) TRY(p.http.settings.vet(snapshot));
        TRY(fetch_files(p, p.listing.weights));
    }
    // An older snapshot that runs stays in use until the new one has its weights.
    if (fetch == Fetch::everything || in_use.empty() || !has_weights(in_use))
        TRY(set_main(p.model, p.listing.commit));
    *folder = snapshot;
    return {};
}

Status hub_pull(const HubSettings& settings, const std::string& hub_id, const Monitor& monitor,
                std::string* folder) {
    if (!is_hub_id(hub_id))
        return wrong_usage("\"%s\" is not a hub id, which looks like moonshotai/Kimi-K3", hub_id.c_str());
    Pull pull{{settings, monitor}, hub_id};
    TRY(list(pull));
    return download(pull, Fetch::everything, Trust::hashes, folder);
}

static Status resolve_folder(const std::string& path, std::string* folder) {
    for (const std::string& candidate : {path, find_snapshot(path)}) {
        if (candidate.empty() || !path_exists(candidate + "/config.json")) continue;
        *folder = candidate;
        return {};
    }
    TRY(refuse_gguf(path));
    return fail("%s is not a checkpoint folder: its config.json %s", path.c_str(),
                why_missing(path + "/config.json").c_str());
}

Status resolve_model(const HubSettings& settings, const std::string& model, Fetch fetch,
                     const Monitor& monitor, std::string* folder) {
    if (is_folder(model)) return resolve_folder(model, folder);
    TRY(refuse_stand_in(model));
    if (path_exists(model)) return fail("%s is a file; give the checkpoint's folder", model.c_str());
    if (!is_hub_id(model))
        return fail("there is no folder \"%s\", nor is that a hub id such as moonshotai/Kimi-K3",
                    model.c_str());

    Pull pull{{settings, monitor}, model};
    const std::string cached = find_snapshot(pull.model.folder);
    if (!cached.empty() && (fetch == Fetch::no_weights || has_weights(cached))) {
        // Offline, a model that has no tokenizer can still be given token ids.
        if (has_small_files(cached) || settings.offline) return resolve_folder(cached, folder);
    }
    Status listed = list(pull);
    if (listed.ok()) return download(pull, fetch, Trust::sizes, folder);
    if (listed.outcome == Outcome::cancelled) return listed;
    if (cached.empty())
        return fail("there is no folder \"%s\", and %s", model.c_str(), listed.message.c_str());
    return fail("the cache holds only part of %s, and %s", model.c_str(), listed.message.c_str());
}

}  // namespace spillway
