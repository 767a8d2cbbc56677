#include "backend/gpu/kernels/move.h"
#include "backend/gpu/kernels/warp.h"

namespace spillway {

constexpr int kMoveThreads = 256, kThreadWords = 8;

static __global__ __launch_bounds__(kMoveThreads) void move(const IN_PLACE Moves a) {
    const DependentLaunch dependency(a.order);
    dependency.await();
    const Moves::Move m = a.moves[blockIdx.y];
    const int64_t first = int64_t(blockIdx.x) * kMoveThreads * kThreadWords;
    const int words = int(std::min<int64_t>(m.words - first, kMoveThreads * kThreadWords));
    in_batches<kThreadWords>(
        threadIdx.x, words, kMoveThreads, [&](int i) { return m.from[first + i]; },
        [&](int i, uint word) { m.to[first + i] = word; });
    raise(a.signal);
}

Launch move_words(const Moves& a) {
    int64_t most = 1;
    for (const Moves::Move& m : std::span(a.moves, a.count)) most = std::max(most, m.words);
    return launch_of(
        move, {blocks_of(ceil_div(most, kMoveThreads * kThreadWords), std::max(a.count, 1)), kMoveThreads},
        a);
}

struct Reading {
    LaunchOrder order;
    uint8_t* memory;
};

static __global__ void read(const Reading a) {
    const DependentLaunch dependency(a.order);
    dependency.await();
    uint seen = 0;
#pragma unroll
    for (int i = 0; i < kThreadWords; i++) {
        const uint4 word =
            load_once(a.memory + ((int64_t(blockIdx.x) * kThreadWords + i) * kMoveThreads + threadIdx.x) *
                                     sizeof(uint4));
        seen |= word.x | word.y | word.z | word.w;
    }
    if (seen == 0) *a.memory = 1;  // never, but the compiler cannot know
}

Launch read_all(uint8_t* memory, int64_t bytes) {
    return launch_of(read, {blocks_of(bytes / (kThreadWords * kMoveThreads * sizeof(uint4))), kMoveThreads},
                     Reading{{}, memory});
}

GPU(Error_t) probe_kernels(Queue* queue) {
    GPU(FuncAttributes) attributes = {};
    const GPU(Error_t) error = GPU(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(read));
    queue->overlaps = kHasNvidiaKernels && attributes.ptxVersion >= 90;
    return error;
}

}  // namespace spillway
