#include "server/server.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <strings.h>
#include <nlohmann/json.hpp>

#include "server/exchange.h"
#include "server/page.h"
#include "server/tokens.h"

namespace spillway {

constexpr int64_t kFailuresOfADeadEngine = 3;
constexpr size_t kMaxLoggedOnce = 1024;

// ---- The log

// Clients choose the names and paths in a line, and could forge another line with control characters.
static void write_log(const Server& server, std::string line) {
    std::ranges::replace_if(
        line, [](char c) { return uint8_t(c) < ' '; }, '?');
    notice(server.log, take_characters(&line, true));
}

void log_once(Server& server, const std::string& line) {
    const std::lock_guard lock(server.log_mutex);
    if (server.logged.size() >= kMaxLoggedOnce || server.logged.contains(line)) return;
    server.logged.insert(line);
    write_log(server, line);
}

// The log holds no text of a request, so the values that a message quotes are taken out.
static std::string without_values(std::string message) {
    message.resize(std::min(message.find("; last read"), message.size()));
    const size_t value = message.find(" is "), wanted = message.rfind("; it must be");
    if (wanted != std::string::npos && value < wanted) message.erase(value, wanted + strlen("; it") - value);
    return message;
}

void log_refusal(Server& server, const HttpRequest& request, const Refusal& refusal) {
    const std::lock_guard lock(server.log_mutex);
    write_log(server, strf("refused %.10s %.100s with %d: %s", request.method.c_str(), request.path.c_str(),
                           refusal.status, without_values(refusal.message).c_str()));
}

HttpResponse refuse(Server& server, const Api& api, const HttpRequest& request, const Refusal& refusal) {
    server.refused += refusal.status < 500;
    log_refusal(server, request, refusal);
    return {.status = refusal.status, .body = api.refusal(refusal)};
}

// ---- Who may call

bool is_loopback(const std::string& host) {
    in_addr v4;
    in6_addr v6;
    if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
    if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
    return strcasecmp(host.c_str(), "localhost") == 0;
}

// HOST, HOST:PORT or [ADDRESS]:PORT.
static bool names_loopback(const std::string& authority) {
    const size_t colon = authority.find_last_not_of("0123456789");
    const std::string host =
        colon != authority.npos && authority[colon] == ':' ? authority.substr(0, colon) : authority;
    return is_loopback(host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host);
}

// The server's own page has the Host as its origin.
static bool admits_origin(const Server& server, const std::string& origin, const std::string& host) {
    const bool is_web = origin.starts_with("http://") || origin.starts_with("https://");
    const std::string authority = is_web ? origin.substr(origin.find('/') + 2) : "";
    if (is_web && (names_loopback(authority) || authority == host)) return true;
    return std::ranges::any_of(server.origins, [&](const std::string& allowed) {
        return allowed == "*" || strcasecmp(allowed.c_str(), origin.c_str()) == 0;
    });
}

// A web page can send requests to any port, and by rebinding its own name can read the replies too.
static std::optional<Refusal> check_sender(const Server& server, const HttpRequest& request) {
    if (server.is_loopback && !names_loopback(request.header("Host")))
        return Refusal{403, "the Host header must be localhost or a loopback address"};
    const std::string origin = request.header("Origin");
    if (origin.empty() || admits_origin(server, origin, request.header("Host"))) return {};
    return Refusal{
        403, strf("the Origin %.100s may not use this server; --allow-origin admits one", origin.c_str())};
}

// Whether a request's header can be repeated in a response.
static bool is_printable(const std::string& value) {
    return !value.empty() && std::ranges::all_of(value, [](char c) { return c >= ' ' && c <= '~'; });
}

static HttpResponse with_cors(const Server& server, const HttpRequest& request, HttpResponse response) {
    const std::string origin = request.header("Origin");
    if (!is_printable(origin) || check_sender(server, request)) return response;
    response.headers.insert(response.headers.end(),
                            {{"Access-Control-Allow-Origin", origin}, {"Vary", "Origin"}});
    return response;
}

// A browser's CORS preflight carries no key, so it is answered without one.
static HttpResponse preflight(const HttpRequest& request) {
    HttpResponse response = {.status = 204,
                             .headers = {{"Access-Control-Allow-Methods", "GET, POST, OPTIONS"},
                                         {"Access-Control-Allow-Private-Network", "true"},
                                         {"Access-Control-Max-Age", "600"}}};
    const std::string wanted = request.header("Access-Control-Request-Headers");
    const bool is_usable = is_printable(wanted) && wanted.size() <= 2048;
    response.headers.emplace_back(
        "Access-Control-Allow-Headers",
        is_usable ? wanted : "Authorization, Content-Type, x-api-key, anthropic-version");
    return response;
}

static bool has_key(const Server& server, const HttpRequest& request) {
    const auto is_key = [&](std::string_view given) {
        return given.size() == server.api_key.size() &&
               CRYPTO_memcmp(given.data(), server.api_key.data(), given.size()) == 0;
    };
    const std::string authorization = request.header("Authorization");
    return server.api_key.empty() || is_key(request.header("x-api-key")) ||
           (strncasecmp(authorization.c_str(), "Bearer ", 7) == 0 && is_key(authorization.substr(7)));
}

// ---- Routes

static HttpResponse health(Server& server, const Api&, const HttpRequest&) {
    const bool is_well = worker_totals(server.worker).failed_in_a_row < kFailuresOfADeadEngine;
    return {.status = is_well ? 200 : 503, .body = dump_json({{"status", is_well ? "ok" : "failing"}})};
}

static HttpResponse metrics(Server& server, const Api&, const HttpRequest&) {
    const Totals t = worker_totals(server.worker);
    const int64_t running = std::min(t.unfinished, server.worker.slots);
    std::string text;
    const auto add = [&](const char* name, const char* help, double value) {
        const char* type = std::string_view(name).ends_with("_total") ? "counter" : "gauge";
        text += strf("# HELP spillway_%s %s\n# TYPE spillway_%s %s\nspillway_%s %.15g\n", name, help, name,
                     type, name, value);
    };
    add("requests_running", "Requests that have a slot.", double(running));
    add("requests_waiting", "Requests that wait for a slot.", double(t.unfinished - running));
    add("requests_completed_total", "Requests that were answered.", double(t.completed));
    add("requests_cancelled_total", "Requests whose client left.", double(t.cancelled));
    add("requests_failed_total", "Requests that failed in the engine.", double(t.failed));
    add("requests_refused_total", "Requests that got a 4xx status.", double(server.refused));
    add("prompt_tokens_total", "Tokens of prompts, cached or not.", double(t.sum.prompt_tokens));
    add("cached_tokens_total", "Tokens of prompts that were not recomputed.", double(t.sum.cached_tokens));
    add("generated_tokens_total", "Tokens of answers.", double(t.sum.generated_tokens));
    add("prefill_seconds_total", "Time that requests spent on their prompts.", t.sum.prefill_seconds);
    add("decode_seconds_total", "Time that requests spent on their answers.", t.sum.decode_seconds);
    return {.type = "text/plain; version=0.0.4", .body = text};
}

// It has the fields that OpenAI's, Anthropic's and vLLM's clients read.
static Json model_json(const Server& server) {
    const time_t started = server.started;
    tm parts = {};
    char date[32];
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&started, &parts));
    const int64_t context = engine_context(server.engine);
    return {{"id", server.model},        {"object", "model"},
            {"created", server.started}, {"owned_by", "spillway"},
            {"type", "model"},           {"display_name", server.model},
            {"created_at", date},        {"max_input_tokens", context},
            {"max_model_len", context}};
}

static HttpResponse models(Server& server, const Api&, const HttpRequest& request) {
    if (request.path != "/v1/models") return {.body = dump_json(model_json(server))};
    return {.body = dump_json({{"object", "list"},
                               {"data", Json::array({model_json(server)})},
                               {"has_more", false},
                               {"first_id", server.model},
                               {"last_id", server.model}})};
}

struct Route {
    std::string_view method, path;
    const Api* api;
    HttpResponse (*handle)(Server&, const Api&, const HttpRequest&);
};

constexpr Route kRoutes[] = {
    {"POST", "/v1/chat/completions", &kOpenAiChat, answer},
    {"POST", "/v1/completions", &kOpenAiCompletions, answer},
    {"POST", "/v1/responses", &kOpenAiResponses, answer},
    {"POST", "/v1/responses/input_tokens", &kOpenAiResponses, count_tokens},
    {"POST", "/v1/messages", &kAnthropicMessages, answer},
    {"POST", "/v1/messages/count_tokens", &kAnthropicMessages, count_tokens},
    {"POST", "/tokenize", nullptr, tokenize},
    {"POST", "/detokenize", nullptr, detokenize},
    {"GET", "/v1/models", nullptr, models},
    {"GET", "/health", nullptr, health},
    {"GET", "/api/hello", nullptr, health},  // Claude Code opens its connection with this
    {"GET", "/metrics", nullptr, metrics},
    {"GET", "/", nullptr, page_file},  // and the files that it loads
    {"GET", "/page/state", nullptr, page_state},
    {"POST", "/page/markdown", nullptr, page_markdown},
};

// Null if there is none.
static const Route* find_route(const Server& server, const HttpRequest& request) {
    const std::string path = request.path == "/v1/models/" + server.model ? "/v1/models"
                             : is_page_file(request.path)                 ? "/"
                                                                          : request.path;
    const Route* route = std::ranges::find(kRoutes, path, &Route::path);
    return route == std::end(kRoutes) ? nullptr : route;
}

static const Api& api_of(const Route* route, const HttpRequest& request) {
    if (route && route->api) return *route->api;
    return request.header("anthropic-version").empty() ? kOpenAiChat : kAnthropicMessages;
}

// Answers all but the requests whose body must be read.
static std::optional<HttpResponse> screen(Server& server, const HttpRequest& request) {
    const Route* route = find_route(server, request);
    const Api& api = api_of(route, request);
    const char* path = request.path.c_str();
    const std::optional<Refusal> refusal = check_sender(server, request);
    if (refusal) return refuse(server, api, request, *refusal);
    if (request.method == "OPTIONS") return preflight(request);
    const bool is_public = route && (route->handle == health || route->handle == page_file);
    if (!is_public && !has_key(server, request))
        return refuse(server, api, request, {401, "the API key is missing or wrong", "invalid_api_key"});
    if (!route) return refuse(server, api, request, {404, strf("there is nothing at %.100s", path)});
    if ((request.method == "HEAD" ? "GET" : request.method) != route->method)
        return refuse(server, api, request, {405, strf("%s takes only %s", path, route->method.data())});
    if (route->method == "POST") return {};
    return route->handle(server, api, request);
}

HttpHandlers server_handlers(Server& server) {
    return {.screen = [&server](const HttpRequest& request) -> std::optional<HttpResponse> {
                std::optional<HttpResponse> response = screen(server, request);
                if (!response) return {};
                return with_cors(server, request, std::move(*response));
            },
            .answer =
                [&server](const HttpRequest& request) {
                    const Route* route = find_route(server, request);
                    return with_cors(server, request, route->handle(server, api_of(route, request), request));
                },
            .refuse =
                [&server](const HttpRequest& request, int status, const std::string& message) {
                    const Api& api = api_of(find_route(server, request), request);
                    return with_cors(server, request, refuse(server, api, request, {status, message}));
                }};
}

}  // namespace spillway
