// Moving memory with kernels. Either side may be pinned host memory, which for small amounts is quicker than
// a copy engine, and lets the host poll a word rather than call the runtime.
#pragma once

#include "backend/gpu/kernels/launch.h"

namespace spillway {

struct Moves {
    static constexpr int kMost = 6;
    struct Move {
        uint32_t* to;
        const uint32_t* from;
        int64_t words;
    };

    LaunchOrder order;
    Move moves[kMost];
    int count = 0;

    Signal signal;
};

inline Moves::Move move_of(void* to, const void* from, int64_t bytes) {
    return {static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from), bytes / 4};
}

Launch move_words(const Moves& moves);

// Only reads, to measure how fast that can go. No byte is zero.
Launch read_all(uint8_t* memory, int64_t bytes);

// Fails if this build has no code for the current device.
GPU(Error_t) probe_kernels(Queue* queue);

}  // namespace spillway
