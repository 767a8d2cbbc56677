#include "hub/hub.h"

#include <unistd.h>

#include <algorithm>

#include "base/text_file.h"
#include "hub/blob.h"
#include "hub/download.h"
#include "hub/drives.h"

namespace spillway {

namespace {

// Hashing a terabyte takes many minutes, so a download that only fills gaps trusts sizes.
enum class Trust { sizes, hashes };

struct Pull {
    Http http;
    std::string name;  // as given
    std::string hub_id = name.substr(0, name.find('@'));
    std::string revision = name == hub_id ? kMainBranch : name.substr(hub_id.size() + 1);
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
    const size_t at = id.find('@');
    if (at != id.npos && !stays_inside(std::string(id.substr(at + 1)))) return false;
    id = id.substr(0, at);
    const size_t slash = id.find('/');
    return slash != std::string_view::npos && is_name(id.substr(0, slash)) && is_name(id.substr(slash + 1));
}

static int64_t total_bytes(const std::vector<HubFile>& files) {
    int64_t bytes = 0;
    for (const HubFile& file : files) bytes += file.bytes;
    return bytes;
}

// A small file may differ because someone has edited it, so what it held is kept beside it.
static Status drop_file(const Pull& p, const HubFile& file, const std::string& path) {
    std::string kept;
    if (!file.in_lfs) {
        std::string data;
        kept = snapshot_path(p.model, p.listing.commit) + "/" + file.path + ".changed";
        while (path_exists(kept)) kept += '~';
        TRY(read_file(path, &data));
        TRY(make_folders(kept.substr(0, kept.rfind('/'))));
        TRY(write_file(kept, data));
    }
    notice(p.http.monitor, file.path + " in the cache is not the hub's; fetching it again" +
                               (kept.empty() ? "" : ". What it held is in " + kept));
    const std::string home = blob_home(p.model, file);
    // Under any other name, it is a file of the user's that the cache was linked to.
    unlink((home.ends_with('/' + file.hash) ? home : blob_path(p.model, file)).c_str());
    if (path_exists(path)) unlink(path.c_str());
    return path_exists(path) ? fail("cannot remove %s", path.c_str()) : Status{};
}

static Status drop_damaged(const Pull& p, const std::vector<HubFile>& files, Trust trust) {
    const auto path_of = [&](const HubFile& file) { return stored_path(p.model, p.listing.commit, file); };
    std::vector<HubFile> stored = files;
    std::erase_if(stored, [&](const HubFile& file) { return !path_exists(path_of(file)); });
    const int64_t all_bytes = total_bytes(stored);
    int64_t earlier_bytes = 0;
    const auto report = [&](int64_t bytes) {
        progress(p.http.monitor, "Checking", earlier_bytes + bytes, all_bytes, Unit::bytes);
        return is_cancelled(p.http.monitor) ? cancelled() : Status{};
    };
    for (const HubFile& file : stored) {
        const std::string path = path_of(file);
        bool is_intact = size_on_disk(path) == file.bytes;
        if (is_intact && trust == Trust::hashes) TRY(blob_check(path, file, report, &is_intact));
        TRY(report(file.bytes));
        earlier_bytes += file.bytes;
        if (!is_intact && path_exists(path)) TRY(drop_file(p, file, path));
    }
    return {};
}

// Finds the shards their places, and says what is to come.
static Status announce(const Pull& p) {
    const HubSettings& settings = p.http.settings;
    const std::vector<HubFile>& files = p.listing.weights;
    if (!settings.drives.empty()) TRY(spread_files(p.model, p.listing.commit, files, settings.drives));
    int64_t need_bytes = 0;
    TRY(check_drives(p.model, p.listing.commit, files, &need_bytes));
    if (need_bytes == 0 && !settings.drives.empty())
        notice(p.http.monitor, "every shard is here already, and --to moves none");
    if (need_bytes == 0) return {};
    std::string size = human_bytes(total_bytes(files)), places;
    if (need_bytes < total_bytes(files)) size = human_bytes(need_bytes) + " left of " + size;
    for (const std::string& drive : settings.drives) places.append(places.empty() ? "" : ", ").append(drive);
    notice(p.http.monitor, strf("Downloading %s (%s) to %s", p.name.c_str(), size.c_str(),
                                (places.empty() ? settings.cache_folder : places).c_str()));
    return {};
}

static Status fetch_files(Pull& p, std::span<const HubFile> files) {
    const std::string address =
        p.http.settings.endpoint + "/" + p.hub_id + "/resolve/" + p.listing.commit + "/";
    return download_files(p.http, address, p.model, p.listing.commit, files);
}

static Status vet(const Pull& p, const std::string& snapshot) {
    std::vector<std::string> shards;
    shards.reserve(p.listing.weights.size());
    for (const HubFile& file : p.listing.weights) shards.push_back(file.path);
    Status status = p.http.settings.vet ? p.http.settings.vet(snapshot, shards) : Status{};
    if (!status.ok()) status.message = p.name + " would not run, so no shard was fetched: " + status.message;
    return status;
}

static Status list(Pull& p) {
    if (p.http.settings.cache_folder.empty()) return fail("there is no cache folder; set HOME or HF_HOME");
    if (p.http.settings.offline) return fail("HF_HUB_OFFLINE forbids downloading %s", p.hub_id.c_str());
    return fetch_listing(p.http, p.hub_id, p.revision, &p.listing);
}

static Status download(Pull& p, Fetch fetch, Trust trust, std::string* folder) {
    const std::string snapshot = snapshot_path(p.model, p.listing.commit);
    if (fetch == Fetch::everything && p.listing.weights.empty())
        return fail("%s has no safetensors weights", p.hub_id.c_str());
    TRY(make_folders(p.model.folder + "/blobs"));
    TRY(drop_damaged(p, p.listing.small_files, trust));
    const std::string in_use = find_snapshot(p.model.folder, p.revision);
    const std::span<const HubFile> small_files = p.listing.small_files;
    TRY(fetch_files(p, small_files.first(small_files.size() - 1)));
    TRY(fetch_files(p, small_files.last(1)));  // config.json says that the others are there
    if (fetch == Fetch::everything) {
        TRY(vet(p, snapshot));
        TRY(drop_damaged(p, p.listing.weights, trust));
        TRY(announce(p));
        TRY(fetch_files(p, p.listing.weights));
    }
    // An older snapshot that runs stays in use until the new one has its weights.
    if (fetch == Fetch::everything || in_use.empty() || !has_weights(in_use))
        TRY(set_ref(p.model, p.revision, p.listing.commit));
    *folder = snapshot;
    return {};
}

Status hub_pull(const HubSettings& settings, const std::string& hub_id, const Monitor& monitor,
                std::string* folder) {
    if (!is_hub_id(hub_id))
        return wrong_usage("\"%s\" is not a hub id, which looks like moonshotai/Kimi-K3 or ORG/NAME@REVISION",
                           hub_id.c_str());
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
    const std::string cached = find_snapshot(pull.model.folder, pull.revision);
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
