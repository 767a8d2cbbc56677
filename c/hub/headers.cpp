// A header does not say how long it is, so each round fetches four times as much of those that are not whole.
#include "hub/headers.h"

#include <nlohmann/json.hpp>

#include <unistd.h>

#include <filesystem>
#include <list>

#include "store/gguf.h"

namespace spillway {

constexpr int64_t kFirstBytes = 256 << 10;

namespace {

struct Header {
    const HubFile& listed;
    std::string path;
    std::string bytes = {};
};

}  // namespace

static Status check_header(const Header& header, bool* is_whole) {
    Shard shard;
    Json metadata;
    TRY(gguf_open(header.path, GgufLists::no_vocabulary, &shard, &metadata));
    *is_whole = !metadata.is_null();
    if (shard.need_bytes <= header.listed.bytes) return {};
    return fail("%s has %ld bytes on the hub, but its header calls for %ld", header.listed.path.c_str(),
                header.listed.bytes, shard.need_bytes);
}

// No hash covers a header, so one that fails is not kept.
static Status drop_whole(std::list<Header>& headers) {
    for (auto header = headers.begin(); header != headers.end();) {
        bool is_whole = false;
        Status status = path_exists(header->path) ? check_header(*header, &is_whole) : Status{};
        if (!status.ok()) {
            unlink(header->path.c_str());
            return status;
        }
        header = is_whole ? headers.erase(header) : std::next(header);
    }
    return {};
}

static Status fetch_more(Http& http, const std::string& url_start, std::list<Header>& headers) {
    std::list<Get> gets;
    std::vector<Get*> round;
    for (Header& header : headers) {
        const HubFile& listed = header.listed;
        const int64_t begin = std::ssize(header.bytes),
                      end = std::min(listed.bytes, std::max(kFirstBytes, 4 * begin));
        const auto take = [&header](int64_t, std::string_view data) {
            header.bytes.append(data);
            return Status{};
        };
        gets.push_back(
            {url_start + url_encode(listed.path, "/"), listed.path, take, begin, end, listed.bytes});
        gets.back().is_done = begin == end;
        round.push_back(&gets.back());
    }
    TRY(http_get_all(http, round));
    for (const Header& header : headers) {
        TRY(make_folders(std::filesystem::path(header.path).parent_path()));
        TRY(write_file(header.path, header.bytes));
    }
    return {};
}

Status fetch_headers(Http& http, const std::string& url_start, const CachedModel& model,
                     const std::string& commit, std::span<const HubFile> files, Status* verdict) {
    std::list<Header> headers;
    for (const HubFile& file : files) headers.push_back({file, header_path(model, commit, file)});
    while (true) {
        *verdict = drop_whole(headers);
        if (!verdict->ok() || headers.empty()) return {};
        TRY(fetch_more(http, url_start, headers));
    }
}

}  // namespace spillway
