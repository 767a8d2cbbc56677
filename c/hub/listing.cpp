#include "hub/listing.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/json.h"

namespace spillway {

constexpr int kMaxPages = 200;
constexpr size_t kMaxFiles = 200'000;
constexpr int64_t kMaxFileBytes = int64_t(1) << 45;  // so that the sum of all files fits 63 bits
constexpr int64_t kMaxSmallBytes = 256 << 20;        // Kimi K3's tensor index has 60 MB

static bool is_hex(std::string_view text, size_t digits) {
    return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_commit(std::string_view text) { return is_hex(text, 40); }

bool stays_inside(const std::string& path) {
    const std::string enclosed = "/" + path + "/";
    for (const char* part : {"//", "/./", "/../"})
        if (enclosed.find(part) != std::string::npos) return false;
    return std::none_of(path.begin(), path.end(), [](unsigned char c) { return c < ' '; });
}

static Status add_entry(const Json& entry, const std::string& what, std::vector<HubFile>* files) {
    Status status;
    const Fields f = fields_of(entry, what, &status);
    if (text(f, "type") != "file") return status;
    const bool in_lfs = has(f, "lfs");
    const Fields content = in_lfs ? section(f, "lfs") : f;
    HubFile file{text(f, "path"), integer(content, "size", 0, kMaxFileBytes), in_lfs, text(content, "oid")};
    expect(f, stays_inside(file.path), "path",
           strf("\"%.200s\" would leave the model's folder", file.path.c_str()));
    expect(content, !file.hash.starts_with('*'), "oid",
           "is hidden, as the model is gated; accept its terms on its page and set HF_TOKEN");
    expect(content, is_hex(file.hash, in_lfs ? 64 : 40), "oid", "is not a hash");
    files->push_back(std::move(file));
    return status;
}

static Status get_json(Http& http, const std::string& url, const std::string& what, Json* json) {
    std::string body;
    TRY(http_get_text(http, url, what, &body));
    return parse_json(body, "the hub's reply for " + what, json);
}

static Status list_files(Http& http, std::string url, const std::string& what, std::vector<HubFile>* files) {
    for (int pages = 0; !url.empty(); pages++) {
        Json page;
        TRY(get_json(http, url, what, &page));
        url = http.next_page;
        for (const Json& entry : page) TRY(add_entry(entry, what, files));
        if (pages == kMaxPages || files->size() > kMaxFiles) return fail("%s is too long", what.c_str());
    }
    return {};
}

static bool ends_with_any(const std::string& path, std::initializer_list<const char*> endings) {
    return std::any_of(endings.begin(), endings.end(), [&](const char* e) { return path.ends_with(e); });
}

static bool holds_weights(const HubFile& file) {
    return file.bytes > kMaxSmallBytes ||
           ends_with_any(file.path,
                         {".safetensors", ".bin", ".bin.index.json", ".pt", ".pth", ".ckpt", ".gguf", ".onnx",
                          ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".npz"});
}

static std::string top_folder(const HubFile& file) { return file.path.substr(0, file.path.find('/') + 1); }

// A folder with weights (onnx/, original/) is another copy of the model. What other folders keep in
// LFS is pictures and training logs.
static void choose_files(const std::vector<HubFile>& files, Listing* listing) {
    std::set<std::string> copies;
    for (const HubFile& file : files)
        if (holds_weights(file)) copies.insert(top_folder(file));
    for (const HubFile& file : files) {
        const std::string folder = top_folder(file);
        if (!folder.empty() && (file.in_lfs || copies.contains(folder))) continue;
        if (file.path.ends_with(".safetensors"))
            listing->weights.push_back(file);
        else if (!holds_weights(file) && !ends_with_any(file.path, {".png", ".jpg", ".gif", ".mp4", ".pdf"}))
            listing->small_files.push_back(file);
    }
    // Mistral publishes its weights a second time, in its own layout.
    const auto is_second = [](const HubFile& file) { return file.path.starts_with("consolidated"); };
    if (!std::all_of(listing->weights.begin(), listing->weights.end(), is_second))
        std::erase_if(listing->weights, is_second);
}

Status fetch_listing(Http& http, const std::string& hub_id, const std::string& revision, Listing* listing) {
    const std::string api = http.settings.endpoint + "/api/models/" + hub_id;
    Json reply;
    TRY(get_json(http, api + "/revision/" + url_encode(revision, ""),
                 revision == "main" ? hub_id : hub_id + '@' + revision, &reply));
    Status status;
    const Fields f = fields_of(reply, "the hub's reply for " + hub_id, &status);
    listing->commit = text(f, "sha");
    expect(f, is_commit(listing->commit), "sha", "is not a commit");
    TRY(status);

    std::vector<HubFile> files;
    TRY(list_files(http, api + "/tree/" + listing->commit + "?recursive=true", "the listing of " + hub_id,
                   &files));
    choose_files(files, listing);
    std::ranges::copy_if(files, std::back_inserter(listing->gguf_files),
                         [](const HubFile& file) { return file.path.ends_with(".gguf"); });
    std::vector<HubFile>& small = listing->small_files;
    const auto config =
        std::find_if(small.begin(), small.end(), [](auto& s) { return s.path == "config.json"; });
    if (config != small.end()) std::rotate(config, config + 1, small.end());
    return {};
}

}  // namespace spillway
