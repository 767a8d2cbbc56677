// libmicrohttpd reads and writes the protocol. It is called from one thread, which also runs its callbacks.
#include "server/http.h"

#include <microhttpd.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/os.h"
#include "server/connection.h"

namespace spillway {

constexpr double kLingerSeconds = 2;
constexpr size_t kMaxLingering = 64;
constexpr unsigned kSpareConnections = 16;  // accepted beyond the limit, while others are being closed
constexpr int kTickMilliseconds = 100;

namespace {

// Closing a socket with bytes unread would reset it, and the client might never see its refusal.
struct Lingering {
    File socket;
    double deadline;
};

}  // namespace

struct HttpState {
    File listener, wakeup;
    HttpHandlers handlers;
    Connections connections;
    std::vector<Lingering> lingering;
    MHD_Daemon* daemon = nullptr;
    std::atomic<bool> stopping = false;
    std::thread thread;
};

static void wake(const HttpState& s) { eventfd_write(s.wakeup.fd, 1); }

// Only from the library's callbacks.
static void suspend(Connection& c) {
    c.is_suspended = true;
    MHD_suspend_connection(c.handle);
}

static void resume(Connection& c) {
    if (!c.is_suspended) return;
    c.is_suspended = false;
    start_window(c);
    MHD_resume_connection(c.handle);
}

// The library then finds the socket at its end, and closes it.
static void drop(Connection& c) {
    if (c.is_dropped) return;
    c.is_dropped = true;
    c.has_left = true;
    shutdown(c.fd, SHUT_RDWR);
    resume(c);
}

// It holds copies, since a handler may outlive the library's connection.
static HttpRequest request_of(const Connection& c) {
    HttpHeaders headers;
    const auto add = [](void* list, MHD_ValueKind, const char* name, const char* value) {
        static_cast<HttpHeaders*>(list)->emplace_back(name, value ? value : "");
        return MHD_YES;
    };
    MHD_get_connection_values(c.handle, MHD_HEADER_KIND, add, &headers);
    return {.method = c.method, .path = c.path, .header = [all = std::move(headers)](const char* wanted) {
                for (const auto& [name, value] : all)
                    if (strcasecmp(name.c_str(), wanted) == 0) return value;
                return std::string();
            }};
}

// ---- Responses

static void post_response(Outbox& outbox, HttpResponse& response) {
    const std::lock_guard lock(outbox.mutex);
    outbox.head = {.status = response.status, .type = response.type, .headers = std::move(response.headers)};
    outbox.bytes = std::move(response.body);
    outbox.is_streamed = bool(response.stream);
    outbox.is_complete = !outbox.is_streamed;
}

static bool has_news(Connection& c) {
    const std::lock_guard lock(c.outbox.mutex);
    return c.stage == ConnectionStage::answering ? c.outbox.head.has_value()
                                                 : c.outbox.is_complete || !c.outbox.bytes.empty();
}

static ssize_t read_outbox(void* connection, uint64_t, char* to, size_t most_bytes) {
    Connection& c = *static_cast<Connection*>(connection);
    if (c.is_dropped) return MHD_CONTENT_READER_END_WITH_ERROR;
    Outbox& outbox = c.outbox;
    const std::lock_guard lock(outbox.mutex);
    const size_t bytes = outbox.bytes.copy(to, most_bytes, outbox.sent_bytes);
    outbox.sent_bytes += bytes;
    c.window_bytes += int64_t(bytes);
    if (outbox.sent_bytes > outbox.bytes.size() / 2) {
        outbox.bytes.substr(outbox.sent_bytes).swap(outbox.bytes);
        outbox.sent_bytes = 0;
    }
    if (bytes > 0) return ssize_t(bytes);
    if (outbox.is_complete) return MHD_CONTENT_READER_END_OF_STREAM;
    suspend(c);
    return 0;
}

static MHD_Result start_sending(Connection& c) {
    std::unique_lock lock(c.outbox.mutex);
    const HttpResponse head = std::move(*c.outbox.head);
    const uint64_t bytes = c.outbox.is_streamed ? MHD_SIZE_UNKNOWN : c.outbox.bytes.size();
    lock.unlock();
    MHD_Response* response =
        MHD_create_response_from_callback(bytes, kUncountedBytes, read_outbox, &c, nullptr);
    if (!response) return MHD_NO;
    MHD_add_response_header(response, "Content-Type", head.type);
    MHD_add_response_header(response, "Cache-Control", "no-store");
    MHD_add_response_header(response, "Connection", "close");
    if (head.status == 429) MHD_add_response_header(response, "Retry-After", "1");
    for (const auto& [name, value] : head.headers)  // it refuses any that has a line break
        MHD_add_response_header(response, name.c_str(), value.c_str());
    c.stage = ConnectionStage::sending;
    start_window(c);
    const MHD_Result queued = MHD_queue_response(c.handle, unsigned(head.status), response);
    MHD_destroy_response(response);
    return queued;
}

static MHD_Result respond_now(Connection& c, HttpResponse response) {
    c.body.reset();
    c.is_released = true;
    post_response(c.outbox, response);
    return start_sending(c);
}

// ---- A request's own thread

static void run_handler(const HttpState& s, Connection& c, HttpRequest request) {
    request.body = {reinterpret_cast<const char*>(c.body.get()), size_t(c.body_bytes)};
    request.has_left = [&c] { return c.has_left.load(); };
    request.release_body = [&s, &c] {
        if (c.is_released) return;
        c.body.reset();
        if (c.parse_cost.bytes > 2 * kLeastParseBytes) release_freed_memory();
        c.is_released = true;
        wake(s);
    };
    HttpResponse response = s.handlers.answer(request);
    request.release_body();
    post_response(c.outbox, response);
    wake(s);
    if (!response.stream) return;
    response.stream([&](std::string_view bytes) {
        if (c.has_left) return false;
        if (bytes.empty()) return true;
        const std::lock_guard lock(c.outbox.mutex);
        c.outbox.bytes += bytes;
        wake(s);
        return true;
    });
    const std::lock_guard lock(c.outbox.mutex);
    c.outbox.is_complete = true;
}

static void start_handler(const HttpState& s, Connection& c) {
    c.stage = ConnectionStage::answering;
    try {
        c.thread = std::thread([&s, &c, request = request_of(c)]() mutable {
            run_handler(s, c, std::move(request));
            c.has_ended = true;
            wake(s);
        });
    } catch (const std::system_error&) {
        drop(c);
    }
}

// ---- Requests

static MHD_Result refuse_size(const HttpState& s, Connection& c) {
    const int64_t limit = s.connections.limits.body_bytes;
    const std::string message = strf("the request is over the limit of %ld bytes%s", limit,
                                     limit < kMaxBodyBytes ? "; a larger --ram raises it" : "");
    return respond_now(c, s.handlers.refuse(request_of(c), 413, message));
}

static MHD_Result take_head(const HttpState& s, Connection& c) {
    const HttpRequest request = request_of(c);
    const uint64_t declared_bytes = strtoull(request.header("Content-Length").c_str(), nullptr, 10);
    c.is_read_whole = declared_bytes == 0 && request.header("Transfer-Encoding").empty();
    std::optional<HttpResponse> response = s.handlers.screen(request);
    if (response) return respond_now(c, std::move(*response));
    const int64_t limit = s.connections.limits.body_bytes;
    if (declared_bytes > uint64_t(limit)) return refuse_size(s, c);
    c.declared_bytes = int64_t(declared_bytes);
    const Status mapped = map_memory(limit, &c.body);
    if (!mapped.ok()) return MHD_NO;
    madvise(c.body.get(), size_t(limit), MADV_NOHUGEPAGE);  // it must cost only what has arrived
    c.stage = ConnectionStage::body;
    start_window(c);
    return MHD_YES;
}

// The library takes no response in the middle of a body, so the rest of one that is too long is discarded.
static void take_piece(HttpState& s, Connection& c, const char* data, size_t* bytes) {
    const int64_t offset_bytes = c.body_bytes;
    if (c.is_released || offset_bytes + int64_t(*bytes) > s.connections.limits.body_bytes) {
        c.body.reset();
        c.is_released = true;
    } else {
        const bool has_room = take_body_bytes(s.connections, c, int64_t(*bytes));
        if (!has_room) return suspend(c);
        memcpy(c.body.get() + offset_bytes, data, *bytes);
        add_parse_cost(c.parse_cost, {data, *bytes});
    }
    *bytes = 0;
}

static MHD_Result end_body(const HttpState& s, Connection& c) {
    c.is_read_whole = true;
    if (c.is_released) return refuse_size(s, c);
    if (const int64_t limit = s.connections.limits.parse_bytes; c.parse_cost.bytes > limit) {
        const std::string message =
            strf("the request has too many JSON values: they would take %s, and the limit is %s",
                 human_bytes(c.parse_cost.bytes).c_str(), human_bytes(limit).c_str());
        return respond_now(c, s.handlers.refuse(request_of(c), 413, message));
    }
    c.stage = ConnectionStage::queued;
    suspend(c);
    return MHD_YES;
}

// Called for the head, for each piece of the body, at its end, and when a suspended connection resumes.
static MHD_Result on_request(void* state, MHD_Connection* handle, const char* path, const char* method,
                             const char*, const char* data, size_t* bytes, void**) {
    HttpState& s = *static_cast<HttpState*>(state);
    Connection& c = *static_cast<Connection*>(
        MHD_get_connection_info(handle, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context);
    if (c.is_dropped) return MHD_NO;
    c.method = method;
    c.path = path;
    if (c.stage == ConnectionStage::head) return take_head(s, c);
    if (c.stage == ConnectionStage::body && *bytes == 0) return end_body(s, c);
    if (c.is_suspended || c.stage == ConnectionStage::sending) return MHD_YES;
    if (c.stage == ConnectionStage::answering) return start_sending(c);
    take_piece(s, c, data, bytes);
    return MHD_YES;
}

static void on_connection(void* state, MHD_Connection* handle, void** context,
                          MHD_ConnectionNotificationCode event) {
    HttpState& s = *static_cast<HttpState*>(state);
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        Connection& c = s.connections.all.emplace_back();
        c.handle = handle;
        c.fd = MHD_get_connection_info(handle, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
        c.opened_seconds = now_seconds();
        *context = &c;
        return;
    }
    Connection& c = *static_cast<Connection*>(*context);
    if (!c.is_read_whole && !c.is_dropped && s.lingering.size() < kMaxLingering) {
        Lingering& lingering = s.lingering.emplace_back();
        lingering.socket.fd = dup(c.fd);
        lingering.deadline = now_seconds() + kLingerSeconds;
    }
    c.handle = nullptr;
    c.is_dropped = true;
    c.has_left = true;
}

// ---- The loop

static void drain_lingering(HttpState& s) {
    const double now = now_seconds();
    for (Lingering& lingering : s.lingering) {
        const ssize_t got = recv(lingering.socket.fd, nullptr, 1 << 20, MSG_DONTWAIT | MSG_TRUNC);
        if (got == 0 || (got < 0 && errno != EAGAIN)) lingering.deadline = 0;
    }
    std::erase_if(s.lingering, [&](const Lingering& lingering) { return lingering.deadline < now; });
}

static void forget_closed(Connections& connections) {
    for (Connection& c : connections.all)
        if (c.has_ended && c.thread.joinable()) c.thread.join();
    const auto is_over = [](const Connection& c) { return !c.handle && !c.thread.joinable(); };
    if (connections.leader && is_over(*connections.leader)) connections.leader = nullptr;
    connections.all.remove_if(is_over);
}

// True if the library has something new to do.
static bool tend_connections(HttpState& s) {
    Connections& connections = s.connections;
    forget_closed(connections);
    for (Connection* c : choose_parsers(connections)) start_handler(s, *c);
    std::vector<Connection*> resumed;
    Connection* reader = choose_reader(connections);
    if (reader) resumed.push_back(reader);
    for (Connection& c : connections.all)
        if (c.is_suspended && c.stage >= ConnectionStage::answering && has_news(c)) resumed.push_back(&c);
    for (Connection* c : resumed) resume(*c);
    const std::vector<Connection*> dropped = choose_dropped(connections, now_seconds());
    for (Connection* c : dropped) drop(*c);
    return !resumed.empty() || !dropped.empty();
}

// The library does not watch suspended connections, so this polls them for clients that hang up.
static void wait_for_events(HttpState& s, bool is_busy) {
    const int library_fd = MHD_get_daemon_info(s.daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    std::vector<pollfd> fds;
    std::vector<Connection*> watched;
    for (Connection& c : s.connections.all) {
        if (!c.is_suspended || c.stage == ConnectionStage::body) continue;
        fds.push_back({c.fd, POLLRDHUP, 0});
        watched.push_back(&c);
    }
    for (const Lingering& lingering : s.lingering) fds.push_back({lingering.socket.fd, POLLIN, 0});
    for (const int fd : {library_fd, s.wakeup.fd}) fds.push_back({fd, POLLIN, 0});
    MHD_UNSIGNED_LONG_LONG milliseconds = kTickMilliseconds;
    MHD_get_timeout(s.daemon, &milliseconds);
    poll(fds.data(), fds.size(), is_busy ? 0 : int(std::min<uint64_t>(milliseconds, kTickMilliseconds)));
    eventfd_t wakeups = 0;
    eventfd_read(s.wakeup.fd, &wakeups);
    for (size_t i = 0; i < watched.size(); i++)
        if (fds[i].revents) drop(*watched[i]);
}

static void run_once(HttpState& s) {
    wait_for_events(s, tend_connections(s));
    MHD_run(s.daemon);
    drain_lingering(s);
}

static void run_loop(HttpState& s) {
    leave_signals_to_main_thread();
    while (!s.stopping) run_once(s);
    std::list<Connection>& all = s.connections.all;
    const auto is_owed = [](const Connection& c) { return c.stage >= ConnectionStage::queued; };
    const double deadline = now_seconds() + kLingerSeconds;
    while (std::ranges::any_of(all, is_owed) && now_seconds() < deadline) run_once(s);
    for (Connection& c : all) drop(c);
    MHD_stop_daemon(s.daemon);
    for (Connection& c : all)
        if (c.thread.joinable()) c.thread.join();
}

static void close_server(HttpState* state) {
    state->stopping = true;
    if (state->thread.joinable()) {
        wake(*state);
        state->thread.join();
    }
    delete state;
}

// ---- Listening

static bool listen_at(const addrinfo& address, File* listener) {
    File socket;
    socket.fd = ::socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    const int on = 1, off = 0;
    setsockopt(socket.fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(socket.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(socket.fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(socket.fd, address.ai_addr, address.ai_addrlen) != 0) return false;
    if (listen(socket.fd, SOMAXCONN) != 0) return false;
    *listener = std::move(socket);
    return true;
}

Status http_bind(const std::string& host, int port, HttpServer* server) {
    server->state = {new HttpState, close_server};
    File& listener = server->state->listener;
    const addrinfo wanted = {.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    const int lookup = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found);
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, freeaddrinfo);
    bool listens = false;
    for (const addrinfo* address = found; address && !listens; address = address->ai_next)
        listens = listen_at(*address, &listener);
    if (!listens)
        return fail("cannot listen on %s, port %d: %s; see --host and --port", host.c_str(), port,
                    lookup ? gai_strerror(lookup) : strerror(errno));
    sockaddr_in6 bound = {};  // both families have the port at the same place
    socklen_t bytes = sizeof bound;
    getsockname(listener.fd, reinterpret_cast<sockaddr*>(&bound), &bytes);
    server->port = ntohs(bound.sin6_port);
    return {};
}

// Connections get at most three quarters of the descriptors; shards and saved state need the others.
static int64_t affordable_connections() {
    rlimit files = {};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_NOFILE, &files);
    return int64_t(std::min<rlim_t>(files.rlim_cur, INT32_MAX) / 4 * 3);
}

Status http_start(HttpServer& server, const HttpLimits& limits, HttpHandlers handlers) {
    HttpState& s = *server.state;
    s.handlers = std::move(handlers);
    s.connections.limits = limits;
    s.connections.limits.connections = std::min(limits.connections, affordable_connections());
    s.wakeup.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (s.wakeup.fd < 0) return fail("cannot start the HTTP server: %s", strerror(errno));
    MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, s.listener.fd, nullptr},
        {MHD_OPTION_CONNECTION_LIMIT, s.connections.limits.connections + kSpareConnections, nullptr},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, kConnectionBufferBytes, nullptr},
        {MHD_OPTION_CONNECTION_TIMEOUT, intptr_t(limits.silent_seconds), nullptr},
        {MHD_OPTION_END, 0, nullptr}};
    s.daemon = MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, nullptr, nullptr, on_request, &s,
                                MHD_OPTION_NOTIFY_CONNECTION, on_connection, &s, MHD_OPTION_ARRAY, options,
                                MHD_OPTION_END);
    if (!s.daemon) return fail("cannot start the HTTP server: %s", strerror(errno));
    s.listener.fd = -1;  // the library closes it
    s.thread = std::thread(run_loop, std::ref(s));
    return {};
}

}  // namespace spillway
