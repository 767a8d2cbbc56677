#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/os.h"

namespace spillway {

constexpr int kMinRetries = 5;
constexpr double kCancelPollSeconds = 0.1;
constexpr double kMaxBackoff = 30;         // times the first pause
constexpr double kMaxAskedSeconds = 3600;  // of a pause that a server asks for
constexpr int64_t kMaxReplyBytes = 64 << 20;

void ClosePool::operator()(void* pool) const { curl_multi_cleanup(pool); }

void CloseRequest::operator()(void* request) const {
    curl_multi_remove_handle(pool, request);
    curl_easy_cleanup(request);
}

static bool is_file(const Get& get) { return get.file_bytes >= 0; }

template <class Number>
static Number reply_info(const Get& get, CURLINFO which) {
    Number value = 0;
    curl_easy_getinfo(get.request.get(), which, &value);
    return value;
}

static long reply_code(const Get& get) { return reply_info<long>(get, CURLINFO_RESPONSE_CODE); }

// `reply` counts the replies of a chain of redirects from 0; -1 is the last.
static std::string reply_header(const Get& get, const char* name, int reply = -1) {
    curl_header* header = nullptr;
    const CURLHcode code = curl_easy_header(get.request.get(), name, 0, CURLH_HEADER, reply, &header);
    return code == CURLHE_OK ? header->value : "";
}

// ---- An attempt

// A server may ignore the range and send everything, and a proxy may send a page of its own.
static void begin_body(Get& get) {
    get.is_partial = reply_code(get) == 206;
    const std::string range = reply_header(get, "Content-Range");  // "bytes 100-199/200"
    const auto length = reply_info<curl_off_t>(get, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T);
    get.reply_bytes = !get.is_partial ? 0 : range.starts_with("bytes ") ? atoll(range.c_str() + 6) : -1;
    if (get.reply_bytes < 0 || get.reply_bytes > get.next_bytes)
        get.complaint = "the server sent a part that was not asked for";
    else if (is_file(get) && !get.is_partial && length >= 0 && length != get.file_bytes)
        get.complaint = strf("the server offered %ld bytes, not the %ld listed", length, get.file_bytes);
}

static size_t on_body(char* bytes, size_t, size_t count, void* context) {
    Get& get = *static_cast<Get*>(context);
    if (reply_code(get) >= 300) return count;
    if (get.reply_bytes < 0) begin_body(get);
    if (!get.complaint.empty()) return 0;
    get.heard_seconds = now_seconds();
    std::string_view data(bytes, count);
    data.remove_prefix(std::min(count, size_t(get.next_bytes - get.reply_bytes)));
    get.reply_bytes += int64_t(count);
    data = data.substr(0, size_t(get.end_bytes - get.next_bytes));
    get.stop = get.take(get.next_bytes, data);
    if (!get.stop.ok()) return 0;
    get.next_bytes += std::ssize(data);
    return get.reply_bytes > get.end_bytes ? 0 : count;
}

static void configure(Get& get, const HubSettings& settings) {
    CURL* r = get.request.get();
    curl_easy_setopt(r, CURLOPT_URL, get.url.c_str());
    curl_easy_setopt(r, CURLOPT_USERAGENT, "spillway");
    curl_easy_setopt(r, CURLOPT_PROTOCOLS_STR,
                     settings.endpoint.starts_with("https:") ? "https" : "http,https");
    curl_easy_setopt(r, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(r, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(r, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(r, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(r, CURLOPT_QUICK_EXIT, 1L);  // cancelling does not wait for a name look-up
    curl_easy_setopt(r, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(r, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(r, CURLOPT_WRITEDATA, &get);
    curl_easy_setopt(r, CURLOPT_PRIVATE, &get);
    if (!settings.ca_file.empty()) curl_easy_setopt(r, CURLOPT_CAINFO, settings.ca_file.c_str());
    const std::string last = get.end_bytes < get.file_bytes ? std::to_string(get.end_bytes - 1) : "";
    if (get.next_bytes > 0 || !last.empty())
        curl_easy_setopt(r, CURLOPT_RANGE, strf("%ld-%s", get.next_bytes, last.c_str()).c_str());
    // libcurl withholds the token from a redirect to another host, port or scheme.
    if (!settings.token.empty() && get.url.starts_with(settings.endpoint + "/")) {
        curl_easy_setopt(r, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(r, CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
    }
}

bool can_start(const Http& http, const Get& get) {
    const double allowed_seconds = is_file(get) ? http.file_seconds : http.api_seconds;
    return !get.request && !get.is_done && now_seconds() >= std::max(get.retry_seconds, allowed_seconds);
}

static Status open_pool(Http& http) {
    if (http.pool) return {};
    http.pool.reset(curl_multi_init());
    if (!http.pool) return fail("cannot start libcurl");
    // No multiplexing: requests that shared a connection would share its bandwidth cap too.
    curl_multi_setopt(http.pool.get(), CURLMOPT_PIPELINING, CURLPIPE_NOTHING);
    return {};
}

Status get_start(Http& http, Get& get) {
    TRY(open_pool(http));
    get.request = {curl_easy_init(), {http.pool.get()}};
    if (!get.request) return fail("cannot start libcurl");
    get.first_bytes = get.next_bytes;
    get.reply_bytes = -1;
    get.has_heeded = false;
    get.complaint.clear();
    get.start_seconds = get.heard_seconds = now_seconds();
    configure(get, http.settings);
    curl_multi_add_handle(http.pool.get(), get.request.get());
    return {};
}

// ---- The end of an attempt

// From `"resolvers";r=0;t=55`: the requests that remain, and the seconds until there are more.
static double limited_seconds(const std::string& limit, bool was_refused) {
    const auto parameter = [&](const char* name) {
        for (size_t at = limit.find(';'); at != limit.npos; at = limit.find(';', at + 1)) {
            const char* text = limit.c_str() + at + 1 + strspn(limit.c_str() + at + 1, " ");
            if (strncmp(text, name, 2) == 0) return double(atoll(text + 2));
        }
        return -1.0;
    };
    return was_refused || parameter("r=") == 0 ? parameter("t=") : 0;
}

// Reads the rate-limit headers of the last reply and of the first, since the hub's own may be a redirect.
static void heed_limits(Http& http, Get& get) {
    if (get.has_heeded) return;
    get.has_heeded = true;
    const long code = reply_code(get);
    const auto asked = double(code >= 400 ? reply_info<curl_off_t>(get, CURLINFO_RETRY_AFTER) : 0);
    const double seconds = std::max({asked, limited_seconds(reply_header(get, "RateLimit"), code == 429),
                                     limited_seconds(reply_header(get, "RateLimit", 0), false)});
    if (seconds <= 0) return;
    double& allowed_seconds = is_file(get) ? http.file_seconds : http.api_seconds;
    if (code < 400 && allowed_seconds < now_seconds())
        notice(http.monitor, strf("the hub's rate limit allows no further request for %g s", seconds));
    allowed_seconds = std::max(allowed_seconds, now_seconds() + std::min(seconds, kMaxAskedSeconds));
}

// Whether a failure may be temporary, and so is worth a retry. Any error from a CDN that the hub redirected
// to counts: signed URLs expire, and CDN nodes fail in many ways.
static bool may_pass(const Http& http, const Get& get, CURLcode result) {
    const long code = reply_code(get);
    if (code == 408 || code == 429 || code >= 500) return true;
    const bool is_known = reply_info<long>(get, CURLINFO_REDIRECT_COUNT) > 0 || get.next_bytes > 0;
    if (code >= 400) return is_file(get) && is_known && reply_header(get, "X-Error-Code").empty();
    if (result == CURLE_URL_MALFORMAT || result == CURLE_UNSUPPORTED_PROTOCOL) return false;
    if (result == CURLE_OK || result == CURLE_TOO_MANY_REDIRECTS) return is_file(get);
    return http.reached;
}

// Without a valid token, the hub gives the same answer for a private model as for one that does not exist.
static std::string explain(const HubSettings& settings, const Get& get, CURLcode result, bool is_final) {
    const long code = reply_code(get);
    const char* remedy = settings.token.empty() ? "set HF_TOKEN" : "check HF_TOKEN";
    const std::string error = reply_header(get, "X-Error-Code");
    if (!get.complaint.empty()) return get.complaint;
    if (error == "GatedRepo") return strf("it is gated; accept its terms on its page and %s", remedy);
    if (error == "RevisionNotFound") return "it has no such branch, tag or commit";
    if (is_final && (code == 401 || code == 403 || code == 404))
        return strf("HTTP %ld; check the name, and %s if the model is private or gated", code, remedy);
    if (code >= 300 && (result == CURLE_OK || result == CURLE_HTTP_RETURNED_ERROR))
        return strf("HTTP %ld", code);
    if (result == CURLE_OPERATION_TIMEDOUT) return strf("no data for %g s", settings.stall_seconds);
    return result == CURLE_OK ? "the reply ended early" : curl_easy_strerror(result);
}

// From `<https://...>; rel="next"`, perhaps one of several.
static std::string next_link(const std::string& links) {
    const size_t end = links.find(">; rel=\"next\"");
    const size_t start = end == std::string::npos ? end : links.rfind('<', end);
    return start == std::string::npos ? "" : links.substr(start + 1, end - start - 1);
}

static Status plan_retry(Http& http, Get& get, CURLcode result) {
    const HubSettings& settings = http.settings;
    const double now = now_seconds();
    if (get.next_bytes > get.first_bytes) get.failures = 0;
    if (get.failures == 0) get.failing_seconds = now;
    const bool is_final = !may_pass(http, get, result);
    const std::string why = explain(settings, get, result, is_final);
    if (is_final || (get.failures >= kMinRetries && now - get.failing_seconds > settings.outage_seconds))
        return fail("cannot get %s from %s: %s", get.what.c_str(), settings.endpoint.c_str(), why.c_str());
    const double backoff = std::min(kMaxBackoff, double(1 << std::min(get.failures, 16)));
    get.failures++;
    get.retry_seconds =
        std::max(now + backoff * settings.retry_seconds, is_file(get) ? http.file_seconds : http.api_seconds);
    if (now < http.quiet_seconds) return {};
    http.quiet_seconds = get.retry_seconds;
    notice(http.monitor,
           strf("%s: %s; trying again in %.0f s", get.what.c_str(), why.c_str(), get.retry_seconds - now));
    return {};
}

static Status end_attempt(Http& http, Get& get, CURLcode result) {
    http.reached |= reply_code(get) != 0;
    heed_limits(http, get);
    get.is_done =
        is_file(get) ? get.next_bytes == get.end_bytes : result == CURLE_OK && reply_code(get) < 300;
    if (get.is_done && !is_file(get)) {
        http.next_page = next_link(reply_header(get, "Link"));
        if (http.next_page.starts_with('/')) http.next_page.insert(0, http.settings.endpoint);
    }
    Status status = get.is_done || !get.stop.ok() ? get.stop : plan_retry(http, get, result);
    get.request.reset();
    return status;
}

Status http_advance(Http& http, std::span<Get* const> gets, double seconds) {
    TRY(open_pool(http));
    CURLM* pool = http.pool.get();
    int count = 0;
    curl_multi_poll(pool, nullptr, 0, int(1000 * std::min(seconds, kCancelPollSeconds)), nullptr);
    if (is_cancelled(http.monitor)) return cancelled();
    const double polled_seconds = now_seconds();
    curl_multi_perform(pool, &count);
    while (const CURLMsg* ended = curl_multi_info_read(pool, &count)) {
        char* get = nullptr;
        curl_easy_getinfo(ended->easy_handle, CURLINFO_PRIVATE, &get);
        TRY(end_attempt(http, *reinterpret_cast<Get*>(get), ended->data.result));
    }
    for (Get* get : gets) {
        if (get->request && get->reply_bytes >= 0) heed_limits(http, *get);
        if (get->request && polled_seconds - get->heard_seconds > http.settings.stall_seconds)
            TRY(end_attempt(http, *get, CURLE_OPERATION_TIMEDOUT));
    }
    return {};
}

Status http_get_all(Http& http, std::span<Get* const> gets) {
    constexpr int kMostAtOnce = 8;
    while (!std::ranges::all_of(gets, &Get::is_done)) {
        for (int open = 0; Get * get : gets) {
            open += !get->is_done;
            if (open <= kMostAtOnce && can_start(http, *get)) TRY(get_start(http, *get));
        }
        TRY(http_advance(http, gets, kCancelPollSeconds));
    }
    return {};
}

Status http_get_text(Http& http, const std::string& url, const std::string& what, std::string* text) {
    text->clear();
    Get get = {url, what, [&](int64_t offset_bytes, std::string_view data) {
                   if (offset_bytes > kMaxReplyBytes)
                       return fail("the hub's reply is too long to be a listing");
                   text->append(data);
                   return Status{};
               }};
    Get* const gets[] = {&get};
    return http_get_all(http, gets);
}

std::string url_encode(std::string_view text, std::string_view kept) {
    std::string encoded;
    for (const unsigned char c : text) {
        const bool plain =
            c < 128 && (isalnum(c) || (c && strchr("-._~", c)) || kept.find(char(c)) != kept.npos);
        encoded += plain ? std::string(1, char(c)) : strf("%%%02X", c);
    }
    return encoded;
}

}  // namespace spillway
