// Moving memory with kernels. Either side may be pinned host memory, which for small amounts is quicker than
// a copy engine, and lets the host poll a word rather than call the runtime.
#ifndef SPILLWAY_KERNELS_MOVE_H
#define SPILLWAY_KERNELS_MOVE_H

#include "backend/gpu/kernels/language.h"

NAMESPACE_BEGIN

CONST int kMostMoves = 6, kMoveThreads = 256;
CONST int kMoveBatch = 8;  // of words or of vectors, for each thread

struct Move {
    Words to, from;
    uint64_t words;
};

ARGUMENTS(Moves) {
    LaunchOrder order;
    Move moves[kMostMoves];
    int count;
    Signal signal;
};

// Only reads, to measure how fast that can go.
ARGUMENTS(Reading) {
    LaunchOrder order;
    Address memory;
    Words zero;  // a word that holds 0, and may be set to 0 again
};

NAMESPACE_END
#endif
