#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/move.h"

KERNEL_BEGIN(read_memory, Reading)
LAUNCH_BOUNDS(kMoveThreads, 1);

DEVICE void run() {
    await_inputs();
    uint seen = 0u;
    UNROLLED (b, kMoveBatch) {
        const uvec4 words = load_once(
            a.memory + ((uint64_t(block_x()) * kMoveBatch + b) * kMoveThreads + thread_index()) * 16);
        seen |= words.x | words.y | words.z | words.w;
    }
    if (seen == 0u) AT(Words(a.memory), 0) = 1u;  // keeps the loads; memory without zeros never gets here
}
KERNEL_END
