// Terminals and pipes for tests.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "base/file.h"
#include "support.h"

namespace spillway {

struct Channel {  // what is written to `program` is read from `user`; on a terminal, the reverse too
    File user, program;
};

inline Channel open_terminal() {
    Channel c;
    REQUIRE_OK(file_open("/dev/ptmx", O_RDWR | O_NOCTTY, &c.user));
    REQUIRE(unlockpt(c.user.fd) == 0);
    REQUIRE_OK(file_open(ptsname(c.user.fd), O_RDWR | O_NOCTTY, &c.program));
    return c;
}

inline Channel open_pipe() {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    Channel c;
    c.user.fd = ends[0];
    c.program.fd = ends[1];
    return c;
}

inline void send(const File& file, std::string_view data) {
    CHECK(write(file.fd, data.data(), data.size()) == data.size());
}

inline std::string read_until(const Channel& c, std::string_view mark) {
    std::string seen;
    pollfd waiting{c.user.fd, POLLIN, 0};
    for (char byte = 0; !seen.ends_with(mark) && poll(&waiting, 1, 20'000) == 1; seen += byte)
        if (read(c.user.fd, &byte, 1) != 1) break;
    return seen;
}

// All that was written since the last call.
inline std::string output(const Channel& c) {
    send(c.program, "$");
    const std::string seen = read_until(c, "$");
    return seen.substr(0, seen.size() - 1);
}

}  // namespace spillway
