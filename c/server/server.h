// The routes of `spillway serve`, and who may use them.
#pragma once

#include <set>

#include "server/api.h"
#include "server/http.h"
#include "server/worker.h"
#include "text/answer_tokens.h"

namespace spillway {

struct Server {
    const Tokenizer& tokenizer;
    const ChatFormat& format;
    const Engine& engine;  // only its limits are read
    std::string model;
    std::string api_key;  // empty for none
    bool is_loopback = true;
    std::vector<std::string> origins = {};  // that may call, beside those on loopback; "*" is any
    Query defaults = {};
    std::optional<std::string> default_system = {};
    bool keeps_seed = false;  // if not, each request gets a new one
    int64_t started = 0;

    Worker worker = {};
    Live* live = nullptr;  // borrowed
    std::atomic<int64_t> open_requests = 0, refused = 0;

    AnswerTokens answer_tokens = {};

    std::mutex log_mutex = {};  // guards the next two
    Monitor log = {};           // for the clients' threads
    std::set<std::string> logged = {};

    std::once_flag grammars_opened = {};  // the grammar library is opened on first use
    Grammars grammars = {};
    Status grammars_status = {};
};

// A name or an address, without a port.
bool is_loopback(const std::string& host);

HttpHandlers server_handlers(Server& server);

// On any thread.
void log_once(Server& server, const std::string& line);
void log_refusal(Server& server, const HttpRequest& request, const Refusal& refusal);
HttpResponse refuse(Server& server, const Api& api, const HttpRequest& request, const Refusal& refusal);

}  // namespace spillway
