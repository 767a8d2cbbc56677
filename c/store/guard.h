// Touching a mapped file that has shrunk, or whose drive fails, raises SIGBUS. A guarded mapping turns into
// zeros instead and remembers that it did, so the work in progress can finish and be thrown away.
#pragma once

#include <atomic>
#include <memory>

#include "base/memory.h"

namespace spillway {

struct GuardedRange {
    std::atomic<uint8_t*> base = nullptr;
    std::atomic<int64_t> bytes = 0;
    std::atomic<bool> tripped = false;
};

struct Unguard {
    void operator()(GuardedRange* range) const;
};
using Guard = std::unique_ptr<GuardedRange, Unguard>;  // must not outlive the mapping

Status guard_mapping(const Mapping& mapping, Guard* guard);
// Whether the mapping has turned into zeros since the last call. If so, it now shows the file again.
bool rearm(const Guard& guard, const File& file);

}  // namespace spillway
