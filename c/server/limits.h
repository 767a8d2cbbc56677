// The memory that a server's requests may take, which the plan sets aside.
#pragma once

#include <cstdint>
#include <string_view>

namespace spillway {

constexpr int64_t kMaxWaiting = 64;  // requests beyond those that are running
constexpr int64_t kMaxBodyBytes = 16 << 20;
constexpr int64_t kConnectionBufferBytes = 36 << 10;  // for 32 kB of headers, then pieces of the body
constexpr int64_t kUncountedBytes = 4 << 10;          // of a body or response; charged to the connection
constexpr int64_t kLeastParseBytes = 1 << 20;         // the least that parsing a request is charged

struct HttpLimits {
    int64_t connections = 768;  // beyond this, the oldest idle or slow one is closed
    int64_t body_bytes = kMaxBodyBytes;
    // For all bodies in memory except the leader's (see Connections).
    int64_t buffered_bytes = body_bytes / 2;
    // For the requests that are being parsed and tokenized. Small ones have their own share, so that they
    // never wait for large ones.
    int64_t parse_bytes = 2 * kLeastParseBytes + body_bytes * 9 / 2;
    int64_t small_parse_bytes = 8 * kLeastParseBytes;
    int64_t unsent_bytes = body_bytes / 4;  // of responses; beyond them, slow readers are closed

    double head_seconds = 30, silent_seconds = 60;
    // While others wait for its memory, a client must transfer slow_bytes every slow_seconds.
    double slow_seconds = 3;
    int64_t slow_bytes = 192 << 10;
};

// Bodies may be smaller than kMaxBodyBytes under a budget of less than 300M.
HttpLimits http_limits(int64_t ram_bytes);
// The most memory that the HTTP layer takes under these limits.
int64_t http_bytes(const HttpLimits& limits);
// The bytes that all waiting and running requests may hold, per token of the context.
int64_t queue_token_bytes(int64_t slots);

// An estimate of the memory that parsing a JSON text will take, updated as the text arrives.
struct ParseCost {
    int64_t bytes = kLeastParseBytes;
    bool in_string = false, is_escaped = false;
};

void add_parse_cost(ParseCost& cost, std::string_view text);

// Gives back to the system what this thread has freed.
void release_freed_memory();

}  // namespace spillway
