// Advisory file locks between processes.
#pragma once

#include <poll.h>
#include <sys/file.h>

#include <cerrno>

#include "base/file.h"
#include "base/monitor.h"

namespace spillway {

// Closing the file releases the lock. On a filesystem without locks, it reports success.
inline bool try_lock(const File& file) {
    return flock(file.fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

// Gives `waiting` as a notice if it must wait.
inline Status wait_for_lock(const File& file, const Monitor& monitor, std::string_view waiting) {
    for (int tries = 0;; tries++) {
        const bool is_locked = try_lock(file);
        if (is_locked) return {};
        if (is_cancelled(monitor)) return cancelled();
        if (tries == 0) notice(monitor, waiting);
        poll(nullptr, 0, 20);
    }
}

}  // namespace spillway
