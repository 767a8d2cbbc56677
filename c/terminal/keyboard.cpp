#include "terminal/keyboard.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "base/os.h"

namespace spillway {

// The longest gap within a burst. Nobody types that fast, but a paste of several lines may stall for longer.
constexpr double kTypingSeconds = 0.015, kStallSeconds = 0.2;

static bool is_newline(char c) { return c == '\r' || c == '\n'; }

// How long from now more input would still belong to the last burst.
static double open_seconds(const Keyboard& k) {
    if (k.bursts.empty()) return 0;
    const std::string& burst = k.bursts.back();
    const bool has_lines = std::any_of(burst.begin(), burst.end() - 1, is_newline);
    return k.last_seconds + (has_lines ? kStallSeconds : kTypingSeconds) - now_seconds();
}

static bool has_input(const Keyboard& k, double seconds) {
    pollfd input = {k.fd, POLLIN, 0};
    return poll(&input, 1, int(1000 * std::max(0.0, seconds))) > 0;
}

static ssize_t receive(Keyboard& k, bool was_waiting) {
    char bytes[4096];
    const ssize_t got = read(k.fd, bytes, sizeof bytes);
    if (got <= 0) return got;
    if (k.bursts.empty() || (!was_waiting && open_seconds(k) < 0)) k.bursts.emplace_back();
    k.bursts.back().append(bytes, size_t(got));
    k.last_seconds = now_seconds();
    return got;
}

Keyboard::~Keyboard() {
    keyboard_take_over(*this);
    if (fd >= 0) tcsetattr(fd, TCSANOW, &usual);
}

Status keyboard_open(int fd, Keyboard* k) {
    k->stop.fd = eventfd(0, EFD_CLOEXEC);
    if (k->stop.fd < 0 || tcgetattr(fd, &k->usual) != 0)
        return fail("cannot read keys from this terminal: %s", strerror(errno));
    k->fd = fd;
    return {};
}

void keyboard_listen(Keyboard& k) {
    termios quiet = k.usual;
    quiet.c_lflag &= ~tcflag_t(ICANON | ECHO);
    quiet.c_lflag |= NOFLSH;
    quiet.c_iflag &= ~tcflag_t(ICRNL);
    quiet.c_cc[VMIN] = 1;
    quiet.c_cc[VTIME] = 0;
    tcsetattr(k.fd, TCSANOW, &quiet);
    k.listener = std::thread([&k] {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        pollfd sources[] = {{k.stop.fd, POLLIN, 0}, {k.fd, POLLIN, 0}};
        for (bool goes_on = true; goes_on;)
            goes_on = poll(sources, 2, -1) > 0 && !sources[0].revents && receive(k, false) > 0;
    });
}

void keyboard_take_over(Keyboard& k) {
    if (!k.listener.joinable()) return;
    eventfd_t count = 1;
    eventfd_write(k.stop.fd, count);
    k.listener.join();
    eventfd_read(k.stop.fd, &count);
}

// Input that is already waiting joins the last burst: it came during a redraw, which can be slow.
ssize_t keyboard_read(Keyboard& k, char* byte) {
    while (k.bursts.empty() || k.taken == k.bursts.front().size()) {
        if (k.bursts.size() > 1) {
            k.bursts.pop_front();
            k.taken = 0;
            continue;
        }
        const ssize_t got = receive(k, has_input(k, 0));
        if (got <= 0) return got;
    }
    *byte = k.bursts.front()[k.taken++];
    return 1;
}

std::string keyboard_rest_of_burst(Keyboard& k) {
    for (bool goes_on = k.bursts.size() == 1; goes_on;)
        goes_on = has_input(k, open_seconds(k)) && receive(k, true) > 0;
    if (k.bursts.empty()) return "";
    std::string rest = k.bursts.front().substr(std::exchange(k.taken, 0));
    k.bursts.pop_front();
    return rest;
}

void keyboard_put_back(Keyboard& k, std::string bytes) {
    if (!bytes.empty()) k.bursts.push_front(std::move(bytes));
}

}  // namespace spillway
