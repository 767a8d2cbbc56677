// The routes of `spillway serve`, and who may use them.
#pragma once

#include "server/api.h"
#include "server/http.h"
#include "server/worker.h"

namespace spillway {

struct Server {
    const Tokenizer& tokenizer;
    const ChatFormat& format;
    const Engine& engine;  // only its limits are read
    std::string model;
    std::string api_key;  // empty for none
    bool is_loopback = true;
    Query defaults = {};
    std::optional<std::string> default_system = {};
    bool keeps_seed = false;  // if not, each request gets a new one
    int64_t started = 0;

    Worker worker = {};
    std::atomic<int64_t> open_requests = 0, refused = 0;

    std::once_flag grammars_opened = {};  // when they are first needed
    Grammars grammars = {};
    Status grammars_status = {};
};

// A name or an address, without a port.
bool is_loopback(const std::string& host);

HttpHandlers server_handlers(Server& server);

}  // namespace spillway
