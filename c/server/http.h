// HTTP/1.1, one request a connection and one thread a request.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/status.h"

namespace spillway {

constexpr int64_t kMaxHeadBytes = 64 << 10, kMaxBodyBytes = 16 << 20;

enum class Body { whole, too_large, broken };

// The functions work until the response has been sent.
struct HttpRequest {
    std::string method, path;
    std::function<std::string(const char* name)> header;  // empty if absent
    std::function<Body(std::string* body)> read_body;
    std::function<bool()> has_left;
};

using Send = std::function<bool(std::string_view bytes)>;  // false once the client has left

struct HttpResponse {
    using Owned = std::unique_ptr<void, void (*)(void*)>;

    int status = 200;
    const char* type = "application/json";
    std::string body = {};
    std::function<void(const Send&)> stream = {};  // instead of a body; it is called after the head is sent
    Owned owned = {nullptr, nullptr};              // what `stream` uses
};

struct HttpState;

// Closing it waits for the handlers that are running.
struct HttpServer {
    std::unique_ptr<HttpState, void (*)(HttpState*)> state = {nullptr, nullptr};
    int port = 0;
};

// Port 0 takes any. Clients wait until http_start.
Status http_bind(const std::string& host, int port, HttpServer* server);
void http_start(HttpServer& server, int threads, std::function<HttpResponse(const HttpRequest&)> handle);

}  // namespace spillway
