#include "server/limits.h"

#include <mimalloc.h>

#include <algorithm>

#pragma weak mi_collect  // a sanitizer brings its own allocator

namespace spillway {

HttpLimits http_limits(int64_t ram_bytes) {
    constexpr int64_t kOtherBytes = 172 << 20;  // the program, the connections and a small model
    return {.body_bytes = std::clamp<int64_t>((ram_bytes - kOtherBytes) / 8, 1 << 20, kMaxBodyBytes)};
}

int64_t http_bytes(const HttpLimits& limits) {
    return limits.connections * (kConnectionBufferBytes + kUncountedBytes) + limits.body_bytes +
           limits.buffered_bytes + limits.parse_bytes + limits.small_parse_bytes + limits.unsent_bytes;
}

int64_t queue_token_bytes(int64_t slots) {
    constexpr int64_t kAnswerTokenBytes = 256;  // a piece of an answer that is sent whole
    return (kMaxWaiting + slots) * int64_t(sizeof(int32_t)) + slots * kAnswerTokenBytes;
}

// The parser holds a string three times over, and once more while a buffer grows. A value takes 16 bytes, in
// an array that grows by doubling. Strings, arrays and objects each have an allocation besides.
void add_parse_cost(ParseCost& cost, std::string_view text) {
    constexpr int64_t kCopies = 4, kValueBytes = 48, kAllocationBytes = 64;
    cost.bytes += kCopies * std::ssize(text);
    for (const char c : text) {
        if (cost.is_escaped) {
            cost.is_escaped = false;
        } else if (cost.in_string) {
            cost.is_escaped = c == '\\';
            cost.in_string = c != '"';
        } else if (c == ',') {
            cost.bytes += kValueBytes;
        } else if (c == '"' || c == '[' || c == '{') {
            cost.in_string = c == '"';
            cost.bytes += kAllocationBytes;
        }
    }
}

void release_freed_memory() {
    if (mi_collect) mi_collect(true);
}

}  // namespace spillway
