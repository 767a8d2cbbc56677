#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/move.h"

KERNEL_BEGIN(move, Moves)
LAUNCH_BOUNDS(kMoveThreads, 1);

DEVICE void run() {
    await_inputs();
    Move m = a.moves[block_y()];
    const uint64_t first = uint64_t(block_x()) * (kMoveThreads * kMoveBatch) + thread_index();
    uint words[kMoveBatch];
    UNROLLED (b, kMoveBatch)
        words[b] = first + b * kMoveThreads < m.words ? AT(m.from, first + b * kMoveThreads) : 0u;
    UNROLLED (b, kMoveBatch)
        if (first + b * kMoveThreads < m.words) AT(m.to, first + b * kMoveThreads) = words[b];
    raise_signal(a.signal);
}
KERNEL_END
