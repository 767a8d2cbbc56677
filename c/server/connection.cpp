#include "server/connection.h"

#include <sys/ioctl.h>

#include <algorithm>

#include "base/os.h"

namespace spillway {

constexpr double kLeastAgeSeconds = 0.25;  // a newer connection is never closed to make room

// Copies of the body that rendering a chat template may make, on top of the parser's. The total is capped at
// parse_bytes, since a text that is far too long is not rendered.
constexpr int64_t kRenderCopies = 12;

static int64_t counted(int64_t bytes) { return std::max<int64_t>(0, bytes - kUncountedBytes); }

static bool is_paused(const Connection& c) { return c.stage == ConnectionStage::body && c.is_suspended; }

// Large bodies leave a quarter of the memory to small ones.
static bool has_room(const Connections& connections, const Connection& c, int64_t bytes) {
    const int64_t limit = connections.limits.buffered_bytes, total = c.body_bytes + bytes;
    const bool is_small = std::max(total, c.declared_bytes) <= limit / 16;
    return &c == connections.leader || counted(total) == 0 ||
           connections.buffered_bytes + bytes <= (is_small ? limit : limit / 4 * 3);
}

bool take_body_bytes(Connections& connections, Connection& c, int64_t bytes) {
    if (!has_room(connections, c, bytes)) return false;
    if (&c != connections.leader)
        connections.buffered_bytes += counted(c.body_bytes + bytes) - counted(c.body_bytes);
    c.body_bytes += bytes;
    c.window_bytes += bytes;
    return true;
}

// The oldest paused upload becomes the leader, so none starves. Among the others the newest resumes first, so
// that it does not wait behind many stalled uploads.
Connection* choose_reader(Connections& connections) {
    if (connections.leader && connections.leader->is_released) connections.leader = nullptr;
    connections.buffered_bytes = 0;
    for (const Connection& c : connections.all) {
        if (!connections.leader && is_paused(c)) connections.leader = &c;
        if (&c != connections.leader && !c.is_released) connections.buffered_bytes += counted(c.body_bytes);
    }
    Connection* reader = nullptr;
    for (Connection& c : connections.all) {
        if (!is_paused(c) || !has_room(connections, c, kConnectionBufferBytes)) continue;
        if (&c == connections.leader) return &c;
        reader = &c;
    }
    return reader;
}

// Small and large requests each go first come, first served.
std::vector<Connection*> choose_parsers(Connections& connections) {
    const HttpLimits& limits = connections.limits;
    int64_t small_bytes = limits.small_parse_bytes, large_bytes = limits.parse_bytes;
    const auto take = [&](const Connection& c) {
        const int64_t bytes = std::min(limits.parse_bytes, c.parse_cost.bytes + kRenderCopies * c.body_bytes);
        int64_t& free_bytes = bytes <= limits.small_parse_bytes / 2 ? small_bytes : large_bytes;
        free_bytes -= bytes;
        return free_bytes;
    };
    for (const Connection& c : connections.all)
        if (c.thread.joinable() && !c.is_released) take(c);
    std::vector<Connection*> parsers;
    for (Connection& c : connections.all) {
        if (c.stage != ConnectionStage::queued || c.is_dropped) continue;
        const int64_t left_bytes = take(c);
        if (left_bytes >= 0) parsers.push_back(&c);
    }
    return parsers;
}

void start_window(Connection& c) {
    c.window_seconds = now_seconds();
    c.window_bytes = 0;
}

static int64_t unsent_bytes(Connection& c) {
    if (c.stage != ConnectionStage::sending) return 0;
    const std::lock_guard lock(c.outbox.mutex);
    return counted(int64_t(c.outbox.bytes.size() - c.outbox.sent_bytes));
}

// If the socket has unread bytes, the server is the slow side, not the client.
static bool has_unread_bytes(const Connection& c) {
    int bytes = 0;
    return ioctl(c.fd, FIONREAD, &bytes) == 0 && bytes > 0;
}

// The connection to close when there are too many. Idle ones go before those with a request under way.
static Connection* crowded_out(Connections& connections, double now) {
    for (const ConnectionStage stage :
         {ConnectionStage::head, ConnectionStage::body, ConnectionStage::sending})
        for (Connection& c : connections.all) {
            const bool is_waited_for = stage != ConnectionStage::sending || !c.is_suspended;
            if (c.stage == stage && is_waited_for && !c.is_dropped &&
                now - c.opened_seconds > kLeastAgeSeconds)
                return &c;
        }
    return nullptr;
}

std::vector<Connection*> choose_dropped(Connections& connections, double now) {
    const HttpLimits& limits = connections.limits;
    int64_t open = 0, all_unsent_bytes = 0;
    for (Connection& c : connections.all) {
        open += !c.is_dropped;
        all_unsent_bytes += c.is_dropped ? 0 : unsent_bytes(c);
    }
    const bool bodies_wait = std::ranges::any_of(connections.all, is_paused);
    std::vector<Connection*> dropped;
    for (Connection& c : connections.all) {
        if (c.window_bytes >= limits.slow_bytes) start_window(c);
        if (c.is_dropped || c.is_suspended) continue;
        const bool is_overdue =
            c.stage == ConnectionStage::head && now - c.opened_seconds > limits.head_seconds;
        const bool is_slow = now - c.window_seconds > limits.slow_seconds;
        const bool holds_body =
            c.stage == ConnectionStage::body && (&c == connections.leader || counted(c.body_bytes) > 0);
        if (is_overdue || (is_slow && bodies_wait && holds_body && !has_unread_bytes(c)) ||
            (is_slow && all_unsent_bytes > limits.unsent_bytes && unsent_bytes(c) > 0))
            dropped.push_back(&c);
    }
    Connection* surplus = open > limits.connections ? crowded_out(connections, now) : nullptr;
    if (surplus) dropped.push_back(surplus);
    return dropped;
}

}  // namespace spillway
