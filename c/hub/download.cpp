// Each connection takes a file. When there are more connections than files, they share out what is left of
// the transfer that would take longest.
#include "hub/download.h"

#include <algorithm>
#include <list>

#include "base/memory.h"
#include "base/os.h"
#include "hub/blob.h"

namespace spillway {

constexpr int64_t kConnections = 16;
constexpr int64_t kMinPartBytes = 128 << 10;
constexpr double kJudgeSeconds = 0.1;  // a transfer's rate is estimated only after this long
constexpr double kSplitSeconds = 0.3;  // one that will end sooner is not worth another request
constexpr double kTickSeconds = 0.02, kSaveSeconds = 0.5;
constexpr double kStartSeconds = 0.003;  // between requests: a burst can overflow a small mirror's backlog
constexpr int kMaxTries = 3;             // of a file whose hash turns out wrong

namespace {

struct Download {
    const HubFile& listed;
    File lock = {};
    Blob blob = {};
    std::list<Get> parts = {};  // those that are not done, in order
    int tries = 0;
    bool is_done = false;
};

enum class Ranges { unknown, being_tried, honoured, ignored };

struct Downloader {
    Http& http;
    const std::string& url_start;
    const CachedModel& model;
    const std::string& commit;
    std::list<const HubFile*> waiting = {};
    std::list<Download> active = {};
    Ranges ranges = Ranges::unknown;
    int64_t total_bytes = 0, done_bytes = 0;
    double started_seconds = 0;  // of the last request
    bool has_said_locked = false;
};

}  // namespace

static Get part_of(Downloader& d, Download& download, ByteRange range) {
    const auto take = [&d, &download](int64_t offset_bytes, std::string_view data) {
        d.done_bytes += std::ssize(data);
        return file_write_at(download.blob.file, offset_bytes, data);
    };
    const HubFile& listed = download.listed;
    return {
        d.url_start + url_encode(listed.path, "/"), listed.path, take, range.begin, range.end, listed.bytes};
}

static Status save_gaps(Download& download) {
    std::vector<ByteRange> gaps;
    for (const Get& part : download.parts)
        if (part.next_bytes < part.end_bytes) gaps.push_back({part.next_bytes, part.end_bytes});
    return blob_save_gaps(download.blob, gaps);
}

static Status open_download(Downloader& d, Download& download) {
    const std::string path = blob_home(d.model, download.listed);
    for (const ByteRange& gap : missing_ranges(path, download.listed))
        download.parts.push_back(part_of(d, download, gap));
    download.tries++;
    return blob_open(path, download.listed, &download.blob);
}

static int64_t bytes_to_fetch(const Downloader& d, const HubFile& file) {
    return path_exists(stored_path(d.model, d.commit, file)) ? 0
                                                             : missing_bytes(blob_home(d.model, file), file);
}

static std::vector<Get*> all_parts(Downloader& d) {
    std::vector<Get*> parts;
    for (Download& download : d.active)
        for (Get& part : download.parts) parts.push_back(&part);
    return parts;
}

// A file that another process is downloading stays waiting, and may then be found whole.
static Status add_downloads(Downloader& d) {
    for (auto file = d.waiting.begin(); file != d.waiting.end() && std::ssize(all_parts(d)) < kConnections &&
                                        std::ssize(d.active) < 2 * kConnections;) {
        const HubFile& listed = **file;
        const auto is_stored = [&] { return path_exists(stored_path(d.model, d.commit, listed)); };
        const auto is_twin = [&](const Download& other) { return other.listed.hash == listed.hash; };
        const bool has_twin = std::ranges::any_of(d.active, is_twin);
        File lock;
        bool is_ours = !has_twin;
        if (is_ours && !is_stored()) TRY(try_lock_blob(d.model, listed, &lock, &is_ours));
        if (!is_ours) {
            if (!has_twin && !d.has_said_locked)
                notice(d.http.monitor, "Waiting for another process that is downloading " + listed.path);
            d.has_said_locked |= !has_twin;
            ++file;
            continue;
        }
        file = d.waiting.erase(file);
        if (is_stored()) {
            TRY(link_blob(d.model, d.commit, listed));
        } else {
            d.active.push_back({listed, std::move(lock)});
            TRY(open_download(d, d.active.back()));
        }
    }
    return {};
}

// 0 while its rate is unknown.
static double seconds_left(const Get& part) {
    const double seconds = now_seconds() - part.start_seconds;
    if (!part.request || part.next_bytes == part.first_bytes || seconds < kJudgeSeconds) return 0;
    return seconds * double(part.end_bytes - part.next_bytes) / double(part.next_bytes - part.first_bytes);
}

static void note_ranges(Downloader& d, std::span<Get* const> parts) {
    for (const Get* part : parts)
        if (part->first_bytes > 0 && part->reply_bytes >= 0 && part->complaint.empty())
            d.ranges = part->is_partial ? Ranges::honoured : Ranges::ignored;
}

// A server that ignores ranges would send each new part all earlier bytes, so the first split is a test.
static Status split_slowest(Downloader& d) {
    const std::vector<Get*> parts = all_parts(d);
    if (parts.empty() || d.ranges == Ranges::being_tried || d.ranges == Ranges::ignored) return {};
    Get& slowest = **std::ranges::max_element(parts, {}, [](const Get* part) { return seconds_left(*part); });
    const int64_t left_bytes = slowest.end_bytes - slowest.next_bytes;
    const int64_t free_connections = kConnections - std::ssize(parts);
    const int64_t pieces =
        std::min({1 + ceil_div(free_connections, std::ssize(parts)), left_bytes / kMinPartBytes,
                  d.ranges == Ranges::honoured ? kConnections : 2});
    if (free_connections <= 0 || pieces < 2 || seconds_left(slowest) < kSplitSeconds) return {};
    if (d.ranges == Ranges::unknown) d.ranges = Ranges::being_tried;
    for (Download& download : d.active) {
        const auto at = std::ranges::find(download.parts, &slowest, [](const Get& part) { return &part; });
        if (at == download.parts.end()) continue;
        for (int64_t piece = pieces - 1; piece > 0; piece--) {
            const int64_t begin = slowest.next_bytes + left_bytes / pieces * piece;
            download.parts.insert(std::next(at), part_of(d, download, {begin, slowest.end_bytes}));
            slowest.end_bytes = begin;
        }
        TRY(save_gaps(download));
    }
    return {};
}

static Status finish(Downloader& d, Download& download) {
    const HubFile& listed = download.listed;
    TRY(blob_finish(download.blob, &download.is_done));
    if (download.is_done) return link_blob(d.model, d.commit, listed);
    if (download.tries == kMaxTries)
        return fail("%s from %s does not match its hash %s", listed.path.c_str(),
                    d.http.settings.endpoint.c_str(), listed.hash.c_str());
    notice(d.http.monitor, listed.path + " does not match its hash; starting it again");
    d.done_bytes -= listed.bytes;
    return open_download(d, download);
}

// Hashes each file up to its first gap, a few megabytes per call. Sets `is_behind` if more bytes are ready.
static Status check_downloads(Downloader& d, bool* is_behind) {
    for (Download& download : d.active) {
        download.parts.remove_if([](const Get& part) { return part.is_done; });
        const int64_t end_bytes =
            download.parts.empty() ? download.listed.bytes : download.parts.front().next_bytes;
        TRY(blob_hash_some(download.blob, end_bytes));
        *is_behind |= download.blob.hashed_bytes < end_bytes;
        if (download.parts.empty() && download.blob.hashed_bytes == end_bytes) TRY(finish(d, download));
    }
    d.active.remove_if([](const Download& download) { return download.is_done; });
    return {};
}

// Lowers `wait_seconds` if another part is ready.
static Status start_a_part(Downloader& d, std::span<Get* const> parts, double* wait_seconds) {
    const auto ready = std::ranges::find_if(parts, [&](const Get* part) { return can_start(d.http, *part); });
    if (ready == parts.end()) return {};
    *wait_seconds = std::min(*wait_seconds, kStartSeconds);
    if (now_seconds() - d.started_seconds < kStartSeconds) return {};
    d.started_seconds = now_seconds();
    return get_start(d.http, **ready);
}

static Status run_downloads(Downloader& d) {
    double saved_seconds = now_seconds();
    while (true) {
        bool is_behind = false;
        TRY(check_downloads(d, &is_behind));
        TRY(add_downloads(d));
        if (d.waiting.empty() && d.active.empty()) return {};
        TRY(split_slowest(d));
        const std::vector<Get*> parts = all_parts(d);
        double wait_seconds = is_behind ? 0 : kTickSeconds;
        TRY(start_a_part(d, parts, &wait_seconds));
        TRY(http_advance(d.http, parts, wait_seconds));
        note_ranges(d, parts);
        progress(d.http.monitor, "Downloading", std::min(d.done_bytes, d.total_bytes), d.total_bytes,
                 Unit::bytes);
        if (now_seconds() - saved_seconds < kSaveSeconds) continue;
        saved_seconds = now_seconds();
        for (Download& download : d.active) TRY(save_gaps(download));
    }
}

Status download_files(Http& http, const std::string& url_start, const CachedModel& model,
                      const std::string& commit, std::span<const HubFile> files) {
    Downloader d = {http, url_start, model, commit};
    for (const HubFile& file : files) {
        d.waiting.push_back(&file);
        d.total_bytes += file.bytes;
        d.done_bytes += file.bytes - bytes_to_fetch(d, file);
    }
    Status status = run_downloads(d);
    for (Download& download : d.active)
        if (path_exists(download.blob.file.path))
            std::ignore = save_gaps(download);  // on failure, the older list is still safe to resume from
    if (status.ok()) progress(http.monitor, "Downloading", d.total_bytes, d.total_bytes, Unit::bytes);
    return status;
}

}  // namespace spillway
