// A kernel with its grid and arguments, kept until its place in the stream is known.
#pragma once

#include <cstring>

#include "backend/gpu/shim.h"
#include "device/op.h"

namespace spillway {

struct BatchRow {  // what kernels know of each row of the batch
    Span span;     // with the device's addresses
    int32_t token;
    int32_t output_row;  // of output i, in row i
};

SHARED_FUNCTION int position_of(const BatchRow& row, int index) {
    return int(row.span.position) + index - int(row.span.first_row);
}

// Launches come in levels, and those of one level do not depend on each other. Where kernels can overlap,
// a level's first starts early and waits for the previous kernel before it reads what that level wrote; only
// then may the next start, which need not wait. Every kernel's arguments begin with this.
struct LaunchOrder {
    bool waits = true;
};

struct Launch {
    static constexpr size_t kMaxArgumentBytes = 2304;

    GPU(Error_t) (*start)(const Queue&, const Launch&, LaunchOrder);
    void (*kernel)();
    Grid grid;
    uint8_t arguments[kMaxArgumentBytes];
};

template <class Arguments>
Launch launch_of(void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments) {
    static_assert(sizeof arguments <= Launch::kMaxArgumentBytes);
    Launch launch;
    launch.start = [](const Queue& queue, const Launch& l, LaunchOrder order) {
        Arguments a;
        memcpy(static_cast<void*>(&a), l.arguments, sizeof a);
        a.order = order;
        return start_kernel(queue, reinterpret_cast<void (*)(Arguments)>(l.kernel), l.grid, a);
    };
    launch.kernel = reinterpret_cast<void (*)()>(kernel);
    launch.grid = grid;
    memcpy(launch.arguments, &arguments, sizeof arguments);
    return launch;
}

inline dim3 blocks_of(int64_t x, int64_t y = 1, int64_t z = 1) {
    return {unsigned(x), unsigned(y), unsigned(z)};
}

// Once a whole grid has written its results, a word in pinned memory gets `value`.
struct Signal {
    volatile uint32_t* word = nullptr;  // null for none
    uint32_t value = 0;
    unsigned* finished_blocks = nullptr;
};

}  // namespace spillway
