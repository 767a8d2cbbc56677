// The connections of the HTTP server, and how they share its memory.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "base/memory.h"
#include "server/http.h"

struct MHD_Connection;

namespace spillway {

enum class ConnectionStage {
    head,       // its request line and headers are arriving
    body,       // its body is arriving, or is paused for lack of memory
    queued,     // its body has arrived, and it waits for memory to parse it
    answering,  // its handler has yet to give a response
    sending,
};

// What a handler's thread hands to the thread that writes.
struct Outbox {
    std::mutex mutex;                  // guards the rest
    std::optional<HttpResponse> head;  // without its body
    std::string bytes;
    size_t sent_bytes = 0;
    bool is_streamed = false, is_complete = false;
};

struct Connection {
    MHD_Connection* handle = nullptr;  // null once the library has closed it
    int fd = -1;
    ConnectionStage stage = ConnectionStage::head;
    bool is_suspended = false, is_dropped = false, is_read_whole = false;
    double opened_seconds = 0;
    double window_seconds = 0;  // start of the window in which the client's rate is measured
    int64_t window_bytes = 0;   // transferred since then

    const char *method = nullptr, *path = nullptr;  // owned by libmicrohttpd
    Mapping body;
    int64_t body_bytes = 0, declared_bytes = 0;  // received so far; its Content-Length, or 0
    ParseCost parse_cost;

    std::thread thread;  // the handler's; it owns the body, and shares only the fields below
    std::atomic<bool> has_left = false, is_released = false, has_ended = false;
    Outbox outbox;
};

struct Connections {
    HttpLimits limits;
    std::list<Connection> all = {};      // the oldest first
    const Connection* leader = nullptr;  // its body may exceed limits.buffered_bytes, so one always finishes
    int64_t buffered_bytes = 0;          // of the others' bodies
};

// Counts the bytes against the limits. False if the connection must pause instead.
bool take_body_bytes(Connections& connections, Connection& c, int64_t bytes);
// Recounts the buffered bytes, and returns a paused connection that may resume reading, or null.
Connection* choose_reader(Connections& connections);
// The queued connections whose parsing fits the memory that is free.
std::vector<Connection*> choose_parsers(Connections& connections);
// The connections to close: overdue, beyond the limit, or slow while holding memory that others wait for.
std::vector<Connection*> choose_dropped(Connections& connections, double now);

// Restarts the measurement of the client's rate, so that time spent waiting for the server does not count.
void start_window(Connection& c);

}  // namespace spillway
