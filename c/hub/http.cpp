#include "hub/http.h"

#include <curl/curl.h>
#include <poll.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/os.h"

namespace spillway {

constexpr int kMaxRetries = 5;  // in a row, without a new byte
constexpr int kCancelPollMs = 100;
constexpr double kMaxPauseSeconds = 300;
constexpr int64_t kMaxReplyBytes = 64 << 20;

namespace {

struct CloseRequest {
    void operator()(CURL* request) const { curl_easy_cleanup(request); }
};

struct Attempt {
    Sink sink;
    int64_t have_bytes;         // the sink holds the body up to here
    int64_t offset_bytes = -1;  // of this reply's next byte, once its body has begun
    double heard_seconds = now_seconds();
    std::unique_ptr<CURL, CloseRequest> request{curl_easy_init()};
    CURLcode result = CURLE_OK;
    Status stop{};  // our own reason for ending it
};

}  // namespace

void ClosePool::operator()(void* pool) const { curl_multi_cleanup(pool); }

static long reply_code(const Attempt& a) {
    long code = 0;
    curl_easy_getinfo(a.request.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
}

static std::string reply_header(const Attempt& a, const char* name) {
    curl_header* header = nullptr;
    const bool found = curl_easy_header(a.request.get(), name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
    return found ? header->value : "";
}

// A server may ignore the range and send everything.
static int64_t body_start_bytes(const Attempt& a) {
    if (reply_code(a) != 206) return 0;
    const std::string range = reply_header(a, "Content-Range");  // "bytes 100-199/200"
    return range.starts_with("bytes ") ? strtoll(range.c_str() + 6, nullptr, 10) : -1;
}

static size_t on_body(char* data, size_t, size_t bytes, void* context) {
    Attempt& a = *static_cast<Attempt*>(context);
    if (a.offset_bytes < 0) a.offset_bytes = body_start_bytes(a);
    if (a.offset_bytes < 0 || a.offset_bytes > a.have_bytes)
        a.stop = fail("the server sent a part of the file that was not asked for");
    else
        a.stop = a.sink.take(a.sink.context, a.offset_bytes, {data, bytes});
    if (!a.stop.ok()) return CURL_WRITEFUNC_ERROR;
    a.offset_bytes += int64_t(bytes);
    a.have_bytes = std::max(a.have_bytes, a.offset_bytes);
    a.heard_seconds = now_seconds();
    return bytes;
}

static void configure(Attempt& a, const HubSettings& settings, const std::string& url) {
    CURL* r = a.request.get();
    curl_easy_setopt(r, CURLOPT_URL, url.c_str());
    curl_easy_setopt(r, CURLOPT_USERAGENT, "spillway");
    curl_easy_setopt(r, CURLOPT_PROTOCOLS_STR,
                     settings.endpoint.starts_with("https:") ? "https" : "http,https");
    curl_easy_setopt(r, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(r, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(r, CURLOPT_FAILONERROR, 1L);  // an error page must not reach the sink
    curl_easy_setopt(r, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(r, CURLOPT_QUICK_EXIT, 1L);  // cancelling does not wait for a name look-up
    curl_easy_setopt(r, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(r, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(r, CURLOPT_WRITEDATA, &a);
    if (!settings.ca_file.empty()) curl_easy_setopt(r, CURLOPT_CAINFO, settings.ca_file.c_str());
    if (a.have_bytes > 0) curl_easy_setopt(r, CURLOPT_RANGE, strf("%ld-", a.have_bytes).c_str());
    // libcurl withholds the token from a redirect to another host, port or scheme.
    if (!settings.token.empty() && url.starts_with(settings.endpoint + "/")) {
        curl_easy_setopt(r, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(r, CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
    }
}

static void perform(Http& http, Attempt& a) {
    CURLM* pool = http.pool.get();
    curl_multi_add_handle(pool, a.request.get());
    while (true) {
        int count = 0;
        curl_multi_perform(pool, &count);
        if (const CURLMsg* done = curl_multi_info_read(pool, &count)) {
            a.result = done->data.result;
            break;
        }
        if (is_cancelled(http.monitor)) a.stop = cancelled();
        if (now_seconds() - a.heard_seconds > http.settings.stall_seconds)
            a.result = CURLE_OPERATION_TIMEDOUT;
        if (!a.stop.ok() || a.result != CURLE_OK) break;
        curl_multi_poll(pool, nullptr, 0, kCancelPollMs, nullptr);
    }
    curl_multi_remove_handle(pool, a.request.get());
    http.reached |= reply_code(a) != 0;
}

static bool worth_retrying(const Http& http, const Attempt& a) {
    const long code = reply_code(a);
    if (code >= 400) return code == 408 || code == 429 || code >= 500;
    switch (a.result) {
        case CURLE_OK:
        case CURLE_URL_MALFORMAT:
        case CURLE_UNSUPPORTED_PROTOCOL:
        case CURLE_TOO_MANY_REDIRECTS:
        case CURLE_PEER_FAILED_VERIFICATION: return false;
        default: return http.reached;
    }
}

// The hub answers a stranger alike for a model that is private and for one that does not exist.
static std::string explain(const HubSettings& settings, const Attempt& a) {
    const long code = reply_code(a);
    const char* remedy = settings.token.empty() ? "set HF_TOKEN" : "check HF_TOKEN";
    if (reply_header(a, "X-Error-Code") == "GatedRepo")
        return strf("it is gated; accept its terms on its page and %s", remedy);
    if (code == 401 || code == 403 || code == 404)
        return strf("HTTP %ld; check the name, and %s if the model is private or gated", code, remedy);
    if (code >= 300 && (a.result == CURLE_OK || a.result == CURLE_HTTP_RETURNED_ERROR))
        return strf("HTTP %ld", code);
    if (a.result == CURLE_OPERATION_TIMEDOUT) return strf("no data for %g s", settings.stall_seconds);
    return curl_easy_strerror(a.result);
}

static double retry_pause_seconds(const HubSettings& settings, const Attempt& a, int retries) {
    curl_off_t asked_seconds = 0;
    curl_easy_getinfo(a.request.get(), CURLINFO_RETRY_AFTER, &asked_seconds);
    return std::min(std::max(settings.retry_seconds * (1 << retries), double(asked_seconds)),
                    kMaxPauseSeconds);
}

// From `<https://...>; rel="next"`, perhaps one of several.
static std::string next_link(const std::string& links) {
    const size_t end = links.find(">; rel=\"next\"");
    const size_t start = end == std::string::npos ? end : links.rfind('<', end);
    return start == std::string::npos ? "" : links.substr(start + 1, end - start - 1);
}

Status http_get(Http& http, const std::string& url, const std::string& what, int64_t offset_bytes,
                Sink sink) {
    if (!http.pool) http.pool.reset(curl_multi_init());
    for (int retries = 0;; retries++) {
        Attempt a{.sink = sink, .have_bytes = offset_bytes};
        if (!http.pool || !a.request) return fail("cannot start libcurl");
        configure(a, http.settings, url);
        perform(http, a);
        TRY(a.stop);
        if (a.result == CURLE_OK && reply_code(a) < 300) {
            http.next_page = next_link(reply_header(a, "Link"));
            if (http.next_page.starts_with('/')) http.next_page.insert(0, http.settings.endpoint);
            return {};
        }
        if (a.have_bytes > offset_bytes) retries = 0;
        offset_bytes = a.have_bytes;
        const std::string why = explain(http.settings, a);
        if (retries == kMaxRetries || !worth_retrying(http, a))
            return fail("cannot get %s from %s: %s", what.c_str(), http.settings.endpoint.c_str(),
                        why.c_str());
        const double seconds = retry_pause_seconds(http.settings, a, retries);
        notice(http.monitor, strf("%s: %s; trying again in %g s", what.c_str(), why.c_str(), seconds));
        TRY(pause_for(seconds, http.monitor));
    }
}

Status http_get_text(Http& http, const std::string& url, const std::string& what, std::string* text) {
    text->clear();
    const auto take = [](void* context, int64_t offset_bytes, std::string_view data) {
        if (offset_bytes > kMaxReplyBytes) return fail("the hub's reply is too long to be a listing");
        static_cast<std::string*>(context)->erase(size_t(offset_bytes)).append(data);
        return Status{};
    };
    return http_get(http, url, what, 0, {text, take});
}

std::string url_path(std::string_view path) {
    std::string encoded;
    for (const unsigned char c : path) {
        const bool plain = c < 128 && (isalnum(c) || (c && strchr("/-._~", c)));
        encoded += plain ? std::string(1, char(c)) : strf("%%%02X", c);
    }
    return encoded;
}

Status pause_for(double seconds, const Monitor& monitor) {
    for (const double end = now_seconds() + seconds; !is_cancelled(monitor);) {
        const double left_ms = (end - now_seconds()) * 1000;
        if (left_ms <= 0) return {};
        poll(nullptr, 0, std::min(int(left_ms) + 1, kCancelPollMs));
    }
    return cancelled();
}

}  // namespace spillway
