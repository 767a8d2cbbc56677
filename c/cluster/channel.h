// The bytes that pass between this rank and one other, in order, and the waits for them.
#pragma once

#include <atomic>
#include <cmath>

#include "cluster/link.h"

namespace spillway {

struct Patience {
    double seconds = INFINITY;
    // Once this is set, a wait lasts only `ending_seconds` more.
    const std::atomic<bool>* is_ending = nullptr;
    double ending_seconds = 0.2;
};

struct PollWait {
    double seconds = 0, ending_seconds = 0;  // so far
    double last_seconds = 0;                 // of the last poll
};

// Between two polls. It yields at first and sleeps later, and fails when the patience has run out.
Status keep_waiting(PollWait& wait, const Patience& patience);

struct RankChannel {
    const Link* link = nullptr;  // borrowed
    int rank = 0;                // at the other end
    Patience patience = {};      // for each message
    Bytes buffer = {};           // of the message that is being written
    size_t written_bytes = 0;
    Bytes unread = {};  // of the last message
};

// The bytes are copied. It waits only while all of the link's buffers are under way.
Status channel_write(RankChannel& channel, std::span<const uint8_t> bytes);
// Starts to send what has been written.
Status channel_flush(RankChannel& channel);
// The same, but it waits until all has left, for MPI moves nothing while it is not called.
Status channel_drain(RankChannel& channel);

// Until there is something to read.
Status channel_await(RankChannel& channel, const Patience& patience);
// Copies what has arrived of the next `*bytes` to `*to`, advancing the pointer and reducing the count. If
// `*to` is null, the bytes are dropped.
Status channel_poll(RankChannel& channel, uint8_t** to, int64_t* bytes);
Status channel_read(RankChannel& channel, Bytes to);

// A text follows its length.
Status channel_write_text(RankChannel& channel, std::string_view text);
Status channel_read_text(RankChannel& channel, std::string* text);

}  // namespace spillway
