// GET requests that outlast a bad network: cut when stalled, retried, resumed, and cancellable.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "hub/hub.h"

namespace spillway {

struct ClosePool {
    void operator()(void* pool) const;
};

struct Http {
    const HubSettings& settings;
    const Monitor& monitor;
    std::unique_ptr<void, ClosePool> pool{};  // libcurl's open connections
    bool reached = false;                     // until a server answers, waiting is unlikely to help
    std::string next_page{};                  // named by the last reply, or empty
};

// Takes the body piece by piece. A retry may go back to bytes already given, but never skips any.
struct Sink {
    void* context;
    Status (*take)(void* context, int64_t offset_bytes, std::string_view data);
};

// Fetches the body from `offset_bytes` on. `what` names it in messages, which never show an address:
// those that redirects give are signed.
Status http_get(Http& http, const std::string& url, const std::string& what, int64_t offset_bytes, Sink sink);
Status http_get_text(Http& http, const std::string& url, const std::string& what, std::string* text);

// Percent-encodes all but the slashes.
std::string url_path(std::string_view path);

// Sleeps, unless cancelled first.
Status pause_for(double seconds, const Monitor& monitor);

}  // namespace spillway
