// The HTTP layer, with small limits and clients that are idle, slow or too many.
#include "server/http.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "base/file.h"
#include "support.h"

namespace spillway {
namespace {

constexpr int64_t kBodyBytes = 1 << 20;

struct Client {
    File socket;

    explicit Client(int port, std::string_view bytes = {}) {
        socket.fd = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        const timeval patience = {60, 0};
        setsockopt(socket.fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
        const sockaddr_in address = {AF_INET, htons(uint16_t(port)), {htonl(INADDR_LOOPBACK)}};
        const int connected = connect(socket.fd, reinterpret_cast<const sockaddr*>(&address), sizeof address);
        if (connected == 0) say(bytes);
    }

    void say(std::string_view bytes) const { send(socket.fd, bytes.data(), bytes.size(), MSG_NOSIGNAL); }

    // Until the server closes. "timed out" if it does not.
    std::string reply() const {
        std::string all(1 << 16, 0), text;
        while (true) {
            const ssize_t got = recv(socket.fd, all.data(), all.size(), 0);
            if (got <= 0) return got < 0 && errno == EAGAIN ? "timed out" : text;
            text.append(all, 0, size_t(got));
        }
    }
};

std::string post(const char* path, int64_t declared_bytes, const std::string& body) {
    return strf("POST %s HTTP/1.1\r\nHost: h\r\nContent-Length: %ld\r\n\r\n", path, declared_bytes) + body;
}

// GET is answered at once. /flood streams until its client is gone, and other paths say the body's size.
struct Served {
    std::atomic<int> handlers = 0, parsing = 0, overlaps = 0, floods_ended = 0;
    HttpServer server;

    explicit Served(HttpLimits limits = {.body_bytes = kBodyBytes}) {
        REQUIRE_OK(http_bind("127.0.0.1", 0, &server));
        const auto screen = [](const HttpRequest& request) -> std::optional<HttpResponse> {
            if (request.method != "GET") return {};
            return HttpResponse{.headers = {{"X-Seen", request.header("host")}}, .body = "well"};
        };
        const auto refuse = [](const HttpRequest&, int status, const std::string& message) {
            return HttpResponse{.status = status, .body = message};
        };
        REQUIRE_OK(
            http_start(server, limits,
                       {screen, [this](const HttpRequest& request) { return answer(request); }, refuse}));
    }

    HttpResponse answer(const HttpRequest& request) {
        handlers++;
        if (request.path == "/flood")
            return {.stream = [this](const Send& send) {
                while (send(std::string(1 << 16, 'x'))) usleep(1000);
                floods_ended++;
            }};
        overlaps += parsing.fetch_add(1) > 0;
        usleep(2000);
        parsing--;
        return {.body = strf("%zu bytes", request.body.size())};
    }

    std::string ask(const std::string& request) const { return Client(server.port, request).reply(); }
    std::string health() const { return ask("GET / HTTP/1.1\r\nHost: h\r\n\r\n"); }
};

TEST_CASE("idle and slow connections get no thread, and the oldest make way for new ones") {
    Served served({.connections = 40, .body_bytes = kBodyBytes});
    std::vector<Client> others;
    for (int i = 0; i < 40; i++)
        for (const std::string& start : {std::string(), std::string("POST / HT"), post("/", 100, "{")})
            others.emplace_back(served.server.port, start);
    const std::string reply = served.health();
    CHECK((reply.ends_with("well") && reply.find("X-Seen: h\r\n") != reply.npos));
    CHECK(served.ask(post("/", 2, "{}")).ends_with("2 bytes"));
    CHECK((served.handlers == 1 && others[0].reply().empty()));
}

TEST_CASE("a head that never ends is cut off") {
    Served served({.head_seconds = 0.1});
    CHECK(Client(served.server.port, "GET / HTTP/1.1\r\n").reply().empty());
}

TEST_CASE("large bodies all arrive, and are parsed one at a time") {
    Served served;
    std::vector<std::string> replies(12);
    std::vector<std::thread> clients;
    clients.reserve(replies.size());
    for (std::string& reply : replies)
        clients.emplace_back(
            [&, to = &reply] { *to = served.ask(post("/", kBodyBytes, std::string(kBodyBytes, ' '))); });
    for (std::thread& client : clients) client.join();
    for (const std::string& reply : replies) CHECK(reply.ends_with("1048576 bytes"));
    CHECK(served.overlaps == 0);
}

TEST_CASE("uploads that have stalled give up their memory to one that has not") {
    Served served({.body_bytes = kBodyBytes, .slow_seconds = 0.5});
    const Client first(served.server.port, post("/", kBodyBytes, std::string(600'000, ' ')));
    for (int i = 0; i < 100; i++) served.health();  // with each, the server reads more of it
    CHECK(served.ask(post("/", kBodyBytes, std::string(kBodyBytes, ' '))).ends_with("1048576 bytes"));
    CHECK(first.reply().empty());
}

TEST_CASE("a client that reads nothing is dropped once its response takes too much memory") {
    Served served({.body_bytes = kBodyBytes, .slow_seconds = 0.1});
    const Client deaf(served.server.port, post("/flood", 0, ""));
    while (served.floods_ended == 0) REQUIRE(served.health().ends_with("well"));
}

TEST_CASE("a body that is too long or too dense gets its refusal, however it is sent") {
    Served served;
    const std::string spaces(3 * kBodyBytes, ' '),
        chunked = "POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n";
    const std::string long_chunk = chunked + "300000\r\n" + spaces + "\r\n0\r\n\r\n";
    std::string dense;
    while (std::ssize(dense) < kBodyBytes - 3) dense += "[],";
    for (const std::string& request : {post("/", 3 * kBodyBytes, spaces), post("/", INT64_MAX, ""),
                                       long_chunk, post("/", std::ssize(dense), dense)})
        CHECK(served.ask(request).starts_with("HTTP/1.1 413"));
    CHECK(served.handlers == 0);
    CHECK(served.ask(chunked + "1\r\n{\r\n1\r\n}\r\n0\r\n\r\n").ends_with("2 bytes"));
    CHECK(served.ask(post("/", std::ssize(dense), '"' + dense.substr(1))).starts_with("HTTP/1.1 200"));
}

}  // namespace
}  // namespace spillway
