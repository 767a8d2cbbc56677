// HTTP/1.1, one request a connection. One thread reads and writes all connections, and a request gets a
// thread of its own only once its body is whole, so a client that is idle or slow holds nothing but memory.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/limits.h"

namespace spillway {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

// Valid until its response is complete, including any stream.
struct HttpRequest {
    std::string method, path;
    std::function<std::string(const char* name)> header;  // empty if absent
    std::string_view body = {};
    std::function<bool()> has_left = {};
    // Says that the body, and the text and JSON made from it, are no longer needed, so that other requests
    // may be parsed. Returning from `answer` says so too.
    std::function<void()> release_body = {};
};

using Send = std::function<bool(std::string_view bytes)>;  // never waits; false once the client has left

struct HttpResponse {
    using Owned = std::unique_ptr<void, void (*)(void*)>;

    int status = 200;
    const char* type = "application/json";
    HttpHeaders headers = {};
    std::string body = {};
    std::function<void(const Send&)> stream = {};  // instead of a body, and only from `answer`
    Owned owned = {nullptr, nullptr};              // what `stream` uses
};

struct HttpHandlers {
    // Before the body is read, on the thread that all connections share: it must be quick. Without a
    // response, the body is read and goes to `answer`.
    std::function<std::optional<HttpResponse>(const HttpRequest&)> screen;
    // On the request's own thread.
    std::function<HttpResponse(const HttpRequest&)> answer;
    // Builds the response to a request that exceeds the limits. It must be quick.
    std::function<HttpResponse(const HttpRequest&, int status, const std::string& message)> refuse;
};

struct HttpState;

// Closing it waits for the handlers that are running, and a moment for their responses to be read.
struct HttpServer {
    std::unique_ptr<HttpState, void (*)(HttpState*)> state = {nullptr, nullptr};
    int port = 0;
};

// Port 0 picks a free one. Clients can connect at once, but are served only after http_start.
Status http_bind(const std::string& host, int port, HttpServer* server);
Status http_start(HttpServer& server, const HttpLimits& limits, HttpHandlers handlers);

}  // namespace spillway
