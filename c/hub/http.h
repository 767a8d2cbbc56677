// GET requests for a bad network: they time out when stalled, retry with backoff, and can be cancelled.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "hub/hub.h"

namespace spillway {

struct ClosePool {
    void operator()(void* pool) const;
};

struct CloseRequest {
    void* pool;
    void operator()(void* request) const;
};

struct Http {
    const HubSettings& settings;
    const Monitor& monitor;
    std::unique_ptr<void, ClosePool> pool{};  // libcurl's open connections
    bool reached = false;                     // a server has answered; until then, network errors are final
    // When the hub's rate limits allow the next request. The hub limits API calls and files separately.
    double api_seconds = 0, file_seconds = 0;
    double quiet_seconds = 0;  // until then, a retry needs no notice of its own
    std::string next_page{};   // named by the last reply to http_get_text, or empty
};

// Some bytes of a body, fetched in as many attempts as it takes. It must stay in place while it runs.
struct Get {
    std::string url;
    std::string what;  // its name in messages, which show no URL because redirects give signed ones
    std::function<Status(int64_t offset_bytes, std::string_view data)> take;  // each byte once, in order
    int64_t next_bytes = 0;
    int64_t end_bytes = INT64_MAX;  // it may be lowered at any time, but not below next_bytes
    int64_t file_bytes = -1;        // the size of a listed file

    bool is_done = false;
    int failures = 0;  // in a row, without a new byte
    double failing_seconds = 0, retry_seconds = 0;

    // The attempt in progress, if there is a request.
    std::unique_ptr<void, CloseRequest> request = {nullptr, {}};
    int64_t first_bytes = 0;   // what next_bytes was at its start
    int64_t reply_bytes = -1;  // the offset of the reply's next byte, once its body has begun
    bool is_partial = false;   // the server has honoured the range
    bool has_heeded = false;   // its rate-limit headers have been read
    double start_seconds = 0, heard_seconds = 0;
    Status stop = {};            // a failure of `take`, which ends the transfer
    std::string complaint = {};  // about a reply that is not what was asked for
};

// Whether it is neither running, nor done, nor waiting for a retry or for the rate limit.
bool can_start(const Http& http, const Get& get);
Status get_start(Http& http, Get& get);
// Waits up to `seconds` for the network, and moves the running ones on. Fails if one has failed for good.
Status http_advance(Http& http, std::span<Get* const> gets, double seconds);

// Runs them to their ends, a few at a time.
Status http_get_all(Http& http, std::span<Get* const> gets);
Status http_get_text(Http& http, const std::string& url, const std::string& what, std::string* text);

// Percent-encodes all but the characters in `kept`, letters, digits and -._~
std::string url_encode(std::string_view text, std::string_view kept);

}  // namespace spillway
