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
    if (seen == 0u) AT(a.zero, 0) = 0u;  // only so that the compiler keeps the loads
}
KERNEL_END
