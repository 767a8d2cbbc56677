#include "cluster/channel.h"

#include <cstring>
#include <thread>

#include "base/os.h"

namespace spillway {

// A long gap between two polls is capped, since it means that this process was stopped and not that the peer
// is slow. The spinning outlasts any gap between two layers of a token.
Status keep_waiting(PollWait& wait, const Patience& patience) {
    constexpr double kLongestGapSeconds = 0.1, kSpinSeconds = 0.5, kSleepSeconds = 2e-3;
    const double now = now_seconds(),
                 gap_seconds =
                     wait.last_seconds > 0 ? std::min(now - wait.last_seconds, kLongestGapSeconds) : 0;
    wait.last_seconds = now;
    wait.seconds += gap_seconds;
    if (patience.is_ending && *patience.is_ending) wait.ending_seconds += gap_seconds;
    if (wait.seconds > patience.seconds) return fail("it did not answer within %g s", patience.seconds);
    if (wait.ending_seconds > patience.ending_seconds) return cancelled();
    if (wait.seconds < kSpinSeconds)
        std::this_thread::yield();
    else
        std::this_thread::sleep_for(std::chrono::duration<double>(kSleepSeconds));
    return {};
}

static Status await_buffer(RankChannel& c) {
    for (PollWait wait; c.buffer.empty();) {
        TRY(c.link->table->next_buffer(c.link->self, c.rank, &c.buffer));
        if (c.buffer.empty()) TRY(keep_waiting(wait, c.patience));
    }
    return {};
}

Status channel_write(RankChannel& c, std::span<const uint8_t> bytes) {
    while (!bytes.empty()) {
        TRY(await_buffer(c));
        const size_t count = std::min(bytes.size(), c.buffer.size() - c.written_bytes);
        memcpy(&c.buffer[c.written_bytes], bytes.data(), count);
        c.written_bytes += count;
        bytes = bytes.subspan(count);
        if (c.written_bytes == c.buffer.size()) TRY(channel_flush(c));
    }
    return {};
}

Status channel_flush(RankChannel& c) {
    if (c.written_bytes == 0) return {};
    c.buffer = {};
    return c.link->table->send(c.link->self, c.rank, int64_t(std::exchange(c.written_bytes, 0)));
}

Status channel_drain(RankChannel& c) {
    TRY(channel_flush(c));
    for (PollWait wait;;) {
        bool have_left = false;
        TRY(c.link->table->test_sends(c.link->self, c.rank, &have_left));
        if (have_left) return {};
        TRY(keep_waiting(wait, c.patience));
    }
}

Status channel_await(RankChannel& c, const Patience& patience) {
    for (PollWait wait; c.unread.empty();) {
        TRY(c.link->table->receive(c.link->self, c.rank, &c.unread));
        if (c.unread.empty()) TRY(keep_waiting(wait, patience));
    }
    return {};
}

Status channel_poll(RankChannel& c, uint8_t** to, int64_t* bytes) {
    while (*bytes > 0) {
        if (c.unread.empty()) TRY(c.link->table->receive(c.link->self, c.rank, &c.unread));
        if (c.unread.empty()) break;
        const int64_t count = std::min(*bytes, std::ssize(c.unread));
        if (*to) *to = std::copy_n(c.unread.data(), count, *to);
        *bytes -= count;
        c.unread = c.unread.subspan(count);
    }
    return {};
}

Status channel_read(RankChannel& c, Bytes to) {
    uint8_t* next = to.data();
    for (int64_t left = std::ssize(to); left > 0;) {
        TRY(channel_await(c, c.patience));
        TRY(channel_poll(c, &next, &left));
    }
    return {};
}

Status channel_write_text(RankChannel& c, std::string_view text) {
    const auto length = uint32_t(text.size());
    TRY(channel_write(c, bytes_of(&length, 1)));
    TRY(channel_write(c, bytes_of(text.data(), length)));
    return channel_drain(c);
}

Status channel_read_text(RankChannel& c, std::string* text) {
    uint32_t length = 0;
    TRY(channel_read(c, bytes_of(&length, 1)));
    text->resize(length);
    return channel_read(c, bytes_of(text->data(), length));
}

}  // namespace spillway
