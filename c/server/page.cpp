#include "server/page.h"

#include <nlohmann/json.hpp>

#include "text/markdown.h"

namespace spillway {

namespace {

struct PageFile {
    std::string_view name, text;
};

}  // namespace

constexpr PageFile kPageFiles[] = {
#include "page.inc"
};

constexpr size_t kMaxMarkdownBytes = 256 << 10;

// Only the page's own files may run, they can reach only this server, and they cannot turn text into HTML.
constexpr const char* kContentPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'";

static const PageFile* find_file(const std::string& path) {
    return std::ranges::find_if(kPageFiles, [&](const PageFile& file) {
        return path == (file.name == "index.html" ? "/" : "/page/" + std::string(file.name));
    });
}

bool is_page_file(const std::string& path) { return find_file(path) != std::end(kPageFiles); }

HttpResponse page_file(Server&, const Api&, const HttpRequest& request) {
    const PageFile& file = *find_file(request.path);
    return {.type = file.name.ends_with(".js")    ? "text/javascript; charset=utf-8"
                    : file.name.ends_with(".css") ? "text/css; charset=utf-8"
                    : file.name.ends_with(".svg") ? "image/svg+xml"
                                                  : "text/html; charset=utf-8",
            .headers = {{"Content-Security-Policy", kContentPolicy},
                        {"X-Content-Type-Options", "nosniff"},
                        {"Referrer-Policy", "same-origin"}},
            .body = std::string(file.text)};
}

HttpResponse page_state(Server& server, const Api&, const HttpRequest&) {
    return {.body = live_state(*server.live)};
}

HttpResponse page_markdown(Server& server, const Api& api, const HttpRequest& request) {
    Json json;
    Status status = parse_body(request.body, &json);
    const std::string markdown = status.ok() ? text({&json, "", &status}, "text") : "";
    if (!status.ok()) return refuse(server, api, request, {400, status.message});
    if (markdown.size() > kMaxMarkdownBytes)
        return refuse(server, api, request, {413, strf("the text has over %zu bytes", kMaxMarkdownBytes)});
    std::string events;
    for (const MarkdownEvent& event : parse_markdown(markdown))
        events.append(events.empty() ? "" : ",")
            .append(dump_json(event.step == MarkdownStep::text   ? Json(event.value)
                              : event.step == MarkdownStep::open ? Json::array({event.tag, event.value})
                                                                 : Json()));
    return {.body = '[' + events + ']'};
}

}  // namespace spillway
