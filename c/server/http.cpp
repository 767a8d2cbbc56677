// cpp-httplib reads and writes the protocol. The connection under it is ours, because the library's own
// neither bounds what it reads nor tells a handler that the client has left.
#include "server/http.h"

#include <httplib.h>
#include <poll.h>

#include "base/os.h"

namespace spillway {

constexpr double kReadSeconds = 30, kWriteSeconds = 60, kLingerSeconds = 2;

namespace {

// Without `override`, since the library's versions ask for different ones of these.
struct Connection : httplib::Stream {
    int fd;
    const std::atomic<bool>& stopping;
    double read_deadline = now_seconds() + kReadSeconds;
    int64_t allowed_bytes = kMaxHeadBytes;
    char buffer[16 << 10];
    std::string_view unread;
    HttpResponse response;

    Connection(int socket, const std::atomic<bool>& stops) : fd(socket), stopping(stops) {}

    bool wait(short events, double deadline) const {
        for (pollfd wanted = {fd, events, 0}; now_seconds() < deadline;) {
            if (poll(&wanted, 1, 100) > 0) return true;
            if (stopping) break;
        }
        return false;
    }

    bool has_left() const {
        pollfd wanted = {fd, POLLRDHUP, 0};
        return poll(&wanted, 1, 0) > 0;
    }

    ssize_t read(char* to, size_t bytes) {
        if (unread.empty()) {
            const ssize_t got =
                allowed_bytes > 0 && wait(POLLIN, read_deadline) ? recv(fd, buffer, sizeof buffer, 0) : -1;
            if (got <= 0) return got;
            unread = {buffer, size_t(got)};
            allowed_bytes -= got;
        }
        bytes = unread.copy(to, bytes);
        unread.remove_prefix(bytes);
        return ssize_t(bytes);
    }

    ssize_t write(const char* from, size_t bytes) {
        for (size_t done = 0; done < bytes;) {
            if (!wait(POLLOUT, now_seconds() + kWriteSeconds)) return -1;
            const ssize_t sent = send(fd, from + done, bytes - done, MSG_NOSIGNAL | MSG_DONTWAIT);
            if (sent < 0 && errno != EAGAIN) return -1;
            done += std::max<ssize_t>(sent, 0);
        }
        return ssize_t(bytes);
    }

    bool is_readable() const { return true; }
    bool is_writable() const { return true; }
    bool wait_readable() const { return true; }
    bool wait_writable() const { return true; }
    void get_remote_ip_and_port(std::string&, int&) const {}
    void get_local_ip_and_port(std::string&, int&) const {}
    socket_t socket() const { return fd; }
    time_t duration() const { return 0; }
};

thread_local Connection* current = nullptr;  // the library hands its handlers nothing of ours

}  // namespace

// Without these headers the library does not slice, compress or take apart a body.
static void accept_head(httplib::Request& request) {
    request.ranges.clear();
    for (const char* name : {"Accept-Encoding", "Content-Type"}) request.headers.erase(name);
    current->allowed_bytes = 2 * kMaxBodyBytes;  // with room for the framing of chunks
    current->read_deadline = now_seconds() + kReadSeconds;
}

struct HttpState : httplib::Server {
    std::function<HttpResponse(const HttpRequest&)> handle;
    int listening_fd = -1;
    std::atomic<bool> stopping = false;
    std::thread listener;

    ~HttpState() override {
        stopping = true;
        if (!listener.joinable()) return;
        stop();
        listener.join();
    }

    template <class Self>
    static void exchange(Self& self, Connection& c, bool closed = false) {
        if constexpr (requires { self.process_request(c, true, closed, accept_head); })
            self.process_request(c, true, closed, accept_head);
        else  // from version 0.17
            self.process_request(c, "", 0, "", 0, true, closed, accept_head);
    }

    bool process_and_close_socket(socket_t fd) override {
        Connection connection(fd, stopping);
        current = &connection;
        exchange(*this, connection);
        current = nullptr;
        // Closing with bytes unread would reset the connection, and the client might never see its refusal.
        shutdown(fd, SHUT_WR);
        connection.response = {};
        const double deadline = now_seconds() + kLingerSeconds;
        while (connection.wait(POLLIN, deadline) &&
               recv(fd, connection.buffer, sizeof connection.buffer, 0) > 0) {
        }
        return close(fd) == 0;
    }
};

static Body read_body(const httplib::Request& request, const httplib::ContentReader* reader,
                      std::string* body) {
    if (!reader || !(request.has_header("Content-Length") || request.has_header("Transfer-Encoding")))
        return Body::whole;
    bool fits = strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10) <= kMaxBodyBytes;
    const bool whole = fits && (*reader)([&](const char* data, size_t bytes) {
                           return fits = body->append(data, bytes).size() <= kMaxBodyBytes;
                       });
    return whole ? Body::whole : fits ? Body::broken : Body::too_large;
}

static void respond(HttpState& server, const httplib::Request& request, const httplib::ContentReader* reader,
                    httplib::Response& out) {
    Connection& connection = *current;
    HttpResponse& response = connection.response;
    response =
        server.handle({.method = request.method,
                       .path = request.path,
                       .header = [&](const char* name) { return request.get_header_value(name); },
                       .read_body = [&](std::string* body) { return read_body(request, reader, body); },
                       .has_left = [&] { return connection.has_left(); }});
    out.status = response.status;
    out.set_header("Cache-Control", "no-store");
    if (response.status == 429) out.set_header("Retry-After", "1");
    if (!response.stream) return out.set_content(response.body, response.type);
    out.set_chunked_content_provider(response.type, [&](size_t, httplib::DataSink& sink) {
        // An empty chunk would end the stream.
        response.stream([&](std::string_view bytes) {
            return !connection.has_left() && (bytes.empty() || sink.write(bytes.data(), bytes.size()));
        });
        sink.done();
        return true;
    });
}

Status http_bind(const std::string& host, int port, HttpServer* server) {
    server->state = {new HttpState, [](HttpState* state) { delete state; }};
    HttpState& s = *server->state;
    s.set_tcp_nodelay(true);
    s.set_socket_options([&s](socket_t fd) {  // by default a second server could share the port
        const int on = 1;
        setsockopt(s.listening_fd = fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    });
    errno = EADDRNOTAVAIL;
    server->port = port == 0 ? s.bind_to_any_port(host) : s.bind_to_port(host, port) ? port : -1;
    if (server->port < 0 || listen(s.listening_fd, SOMAXCONN) != 0)  // the library's backlog is 5
        return fail("cannot listen on %s, port %d: %s; see --host and --port", host.c_str(), port,
                    strerror(errno));
    return {};
}

void http_start(HttpServer& server, int threads, std::function<HttpResponse(const HttpRequest&)> handle) {
    using httplib::Request, httplib::Response;
    HttpState& s = *server.state;
    s.handle = std::move(handle);
    s.new_task_queue = [threads] { return new httplib::ThreadPool(threads); };
    // The library matches paths by recursion, so a long one is answered before it gets there.
    s.set_pre_routing_handler([&s](const Request& request, Response& response) {
        if (request.method == "POST" && request.path.size() < 256)
            return HttpState::HandlerResponse::Unhandled;
        respond(s, request, nullptr, response);
        return HttpState::HandlerResponse::Handled;
    });
    s.Post("[^]*", [&s](const Request& request, Response& response, const httplib::ContentReader& reader) {
        respond(s, request, &reader, response);
    });
    s.listener = std::thread([&s] {
        leave_signals_to_main_thread();
        s.listen_after_bind();
    });
    while (!s.is_running()) std::this_thread::yield();  // until then it could not be stopped
}

}  // namespace spillway
