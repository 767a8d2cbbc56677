#include "hub/hub.h"

#include <unistd.h>

#include <algorithm>

#include "base/text_file.h"
#include "hub/blob.h"
#include "hub/download.h"
#include "hub/drives.h"
#include "hub/headers.h"
#include "store/checkpoint.h"

namespace spillway {

namespace {

// Hashing a terabyte takes many minutes, so a download that only fills gaps trusts sizes.
enum class Trust { sizes, hashes };

struct Pull {
    Http http;
    std::string name;  // as given
    std::string address = name.substr(0, name.find(':'));
    std::string variant = name == address ? "" : name.substr(address.size() + 1);
    std::string hub_id = address.substr(0, address.find('@'));
    std::string revision = address == hub_id ? kMainBranch : address.substr(hub_id.size() + 1);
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
    if (id.ends_with(':')) return false;
    id = id.substr(0, id.find(':'));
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

// Assigns the shards to drives, checks the free space, reports the size and asks for confirmation.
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
    return settings.confirm ? settings.confirm(need_bytes) : Status{};
}

static std::string files_url(const Pull& p) {
    return p.http.settings.endpoint + "/" + p.hub_id + "/resolve/" + p.listing.commit + "/";
}

static Status fetch_files(Pull& p, std::span<const HubFile> files) {
    return download_files(p.http, files_url(p), p.model, p.listing.commit, files);
}

static Status would_not_run(const Pull& p, Status status) {
    if (!status.ok()) status.message = p.name + " would not run, so no shard was fetched: " + status.message;
    return status;
}

// `folder` holds what settings.vet checks before any weights are fetched.
static Status fetch_weights(Pull& p, const std::string& folder, Trust trust) {
    std::vector<std::string> shards;
    shards.reserve(p.listing.weights.size());
    for (const HubFile& file : p.listing.weights) shards.push_back(file.path);
    if (p.http.settings.vet) TRY(would_not_run(p, p.http.settings.vet(folder, shards)));
    TRY(drop_damaged(p, p.listing.weights, trust));
    TRY(announce(p));
    for (const HubFile& file : p.listing.weights)
        if (file.path.ends_with(".gguf")) TRY(mark_unfinished(p.model, p.listing.commit, file));
    TRY(fetch_files(p, p.listing.weights));
    for (const HubFile& file : p.listing.weights) unmark_unfinished(p.model, p.listing.commit, file);
    return {};
}

static Status list(Pull& p) {
    if (p.http.settings.cache_folder.empty()) return fail("there is no cache folder; set HOME or HF_HOME");
    if (p.http.settings.offline) return fail("HF_HUB_OFFLINE forbids downloading %s", p.hub_id.c_str());
    return fetch_listing(p.http, p.hub_id, p.revision, &p.listing);
}

static std::vector<GgufVariant> variants_of(const Listing& listing) {
    std::vector<std::string> paths;
    paths.reserve(listing.gguf_files.size());
    for (const HubFile& file : listing.gguf_files) paths.push_back(file.path);
    return gguf_variants(paths);
}

static bool wants_gguf(const Pull& p) {
    return !p.variant.empty() || (p.listing.weights.empty() && !variants_of(p.listing).empty());
}

// Makes the variant's files the listing's weights, and fetches their headers.
static Status look_into(Pull& p, const GgufVariant& variant, HubVariant* found) {
    std::vector<HubFile>& files = p.listing.weights = {};
    *found = {variant.name};
    for (const std::string& path : variant.paths) {
        const auto file = std::ranges::find(p.listing.gguf_files, path, &HubFile::path);
        if (file == p.listing.gguf_files.end()) {
            found->verdict = fail("the repository lacks %s", path.c_str());
            return {};
        }
        files.push_back(*file);
    }
    found->bytes = total_bytes(files);
    found->header_path = header_path(p.model, p.listing.commit, files[0]);
    return fetch_headers(p.http, files_url(p), p.model, p.listing.commit, files, &found->verdict);
}

static Status list_variants(Pull& p, std::vector<HubVariant>* found) {
    const std::vector<GgufVariant> variants = variants_of(p.listing);
    notice(p.http.monitor, strf("Reading the headers of %zu GGUF files", p.listing.gguf_files.size()));
    for (const GgufVariant& variant : variants) TRY(look_into(p, variant, &found->emplace_back()));
    std::ranges::stable_sort(*found, {}, &HubVariant::bytes);
    return {};
}

static Status download_gguf(Pull& p, Fetch fetch, Trust trust, std::string* path) {
    const std::vector<GgufVariant> variants = variants_of(p.listing);
    const GgufVariant* variant = find_variant(variants, p.variant, Match::or_by_words);
    const char* address = p.address.c_str();
    if (variants.empty()) return fail("%s has no GGUF files; leave out :%s", address, p.variant.c_str());
    if (!variant)
        return fail(
            "name one of the GGUF variants of %s, as in %s:%s. They are %s; `spillway pull %s` compares them",
            address, address, variants[0].name.c_str(), variant_names(variants).c_str(), address);
    HubVariant found;
    TRY(look_into(p, *variant, &found));
    TRY(would_not_run(p, found.verdict));
    *path = found.header_path;
    if (fetch == Fetch::no_weights) return {};
    TRY(make_folders(p.model.folder + "/blobs"));
    TRY(fetch_weights(p, found.header_path, trust));
    *path = snapshot_path(p.model, p.listing.commit) + "/" + variant->paths[0];
    // If the branch points to a snapshot with safetensors weights, moving it would lose them.
    const bool has_other_use = has_weights(find_snapshot(p.model.folder, p.revision));
    return has_other_use ? Status{} : set_ref(p.model, p.revision, p.listing.commit);
}

static Status download(Pull& p, Fetch fetch, Trust trust, std::string* folder) {
    if (wants_gguf(p)) return download_gguf(p, fetch, trust, folder);
    if (p.listing.small_files.empty() || p.listing.small_files.back().path != "config.json")
        return fail("%s has no config.json; choose a repository with a safetensors checkpoint or GGUF files",
                    p.hub_id.c_str());
    const std::string snapshot = snapshot_path(p.model, p.listing.commit);
    if (fetch == Fetch::everything && p.listing.weights.empty())
        return fail("%s has no safetensors weights", p.hub_id.c_str());
    TRY(make_folders(p.model.folder + "/blobs"));
    TRY(drop_damaged(p, p.listing.small_files, trust));
    const std::string in_use = find_snapshot(p.model.folder, p.revision);
    const std::span<const HubFile> small_files = p.listing.small_files;
    TRY(fetch_files(p, small_files.first(small_files.size() - 1)));
    TRY(fetch_files(p, small_files.last(1)));  // config.json last: it marks the others as complete
    if (fetch == Fetch::everything) TRY(fetch_weights(p, snapshot, trust));
    // An older snapshot that runs stays in use until the new one has its weights.
    if (fetch == Fetch::everything || in_use.empty() || !has_weights(in_use))
        TRY(set_ref(p.model, p.revision, p.listing.commit));
    *folder = snapshot;
    return {};
}

Status hub_pull(const HubSettings& settings, const std::string& hub_id, const Monitor& monitor,
                std::string* folder, std::vector<HubVariant>* variants) {
    if (!is_hub_id(hub_id))
        return wrong_usage(
            "\"%s\" is not a hub id, which looks like moonshotai/Kimi-K3 or ORG/NAME[@REVISION][:QUANT]",
            hub_id.c_str());
    Pull pull{{settings, monitor}, hub_id};
    TRY(list(pull));
    if (variants && pull.variant.empty() && wants_gguf(pull)) return list_variants(pull, variants);
    return download(pull, Fetch::everything, Trust::hashes, folder);
}

// GGUF files count unless there are safetensors: their publishers often put a config.json beside them.
static Status resolve_folder(const std::string& path, std::string* folder) {
    for (const std::string& candidate : {path, find_snapshot(path)}) {
        if (candidate.empty()) continue;
        const bool has_config = path_exists(candidate + "/config.json");
        const bool has_safetensors =
            has_config && (has_shards(candidate) || path_exists(candidate + "/" + kIndexFile));
        const std::vector<GgufVariant> variants =
            has_safetensors ? std::vector<GgufVariant>() : gguf_variants_in(candidate);
        if (variants.size() > 1)
            return fail("%s holds several GGUF models (%s); name a file of one", path.c_str(),
                        variant_names(variants).c_str());
        if (variants.empty() && !has_config) continue;
        *folder = variants.empty() ? candidate : variants[0].paths[0];
        return {};
    }
    return fail("%s is not a checkpoint folder: its config.json %s", path.c_str(),
                why_missing(path + "/config.json").c_str());
}

Status resolve_model(const HubSettings& settings, const std::string& model, Fetch fetch,
                     const Monitor& monitor, std::string* folder) {
    if (is_folder(model)) return resolve_folder(model, folder);
    if (path_exists(model) && is_gguf(model)) {
        *folder = split_set(model)[0];
        return {};
    }
    TRY(refuse_stand_in(model));
    if (path_exists(model))
        return fail("%s is a file; give the checkpoint's folder, or a GGUF file", model.c_str());
    if (is_gguf(model) && model.find(':') == model.npos)
        return fail("%s %s", model.c_str(), why_missing(model).c_str());
    if (!is_hub_id(model))
        return fail("there is no folder \"%s\", nor is that a hub id such as moonshotai/Kimi-K3",
                    model.c_str());

    Pull pull{{settings, monitor}, model};
    const std::string cached = find_snapshot(pull.model.folder, pull.revision);
    const auto finds_gguf = [&](Match match) {
        *folder = find_cached_gguf(pull.model.folder, pull.revision, pull.variant, match);
        return !folder->empty();
    };
    if (finds_gguf(Match::exactly)) return {};
    if (pull.variant.empty() && !cached.empty() && (fetch == Fetch::no_weights || has_weights(cached))) {
        // Offline, a model that has no tokenizer can still be given token ids.
        if (has_small_files(cached) || settings.offline) return resolve_folder(cached, folder);
    }
    Status listed = list(pull);
    if (listed.ok()) return download(pull, fetch, Trust::sizes, folder);
    if (listed.outcome == Outcome::cancelled) return listed;
    // A partial name comes last, since the hub may have a variant with exactly that name.
    if (finds_gguf(Match::or_by_words)) return {};
    if (cached.empty())
        return fail("there is no folder \"%s\", and %s", model.c_str(), listed.message.c_str());
    return fail("the cache holds only part of %s, and %s", model.c_str(), listed.message.c_str());
}

}  // namespace spillway
