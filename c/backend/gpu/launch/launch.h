// A kernel with its grid and arguments, kept until its place in the stream is known.
#pragma once

#include <cstring>

#include "backend/gpu/kernels/language.h"

#ifdef SPILLWAY_VULKAN
#include "backend/gpu/vulkan/kernel_handle.h"
#else
#include "backend/gpu/cuda/shim.h"
#endif

namespace spillway {

// The kernels of nvidia/ are optional: they are faster replacements for portable ones.
constexpr bool kHasNvidiaKernels = SPILLWAY_NVIDIA;

struct TensorCores {  // what those kernels find on a card
    int multiprocessors = 0;
    bool has_fp8 = false;
    bool has_warpgroups = false;  // Hopper's matmuls, and its shared memory
};

struct Blocks {
    int64_t x, y = 1, z = 1;
};

// As Grid::threads, for a kernel on fragments: eight waves, whose size depends on the device.
constexpr int kEightWaves = 0;

struct Grid {
    Blocks blocks;
    int threads;
    int shared_bytes = 0;  // only in nvidia/
    // The kernel runs just before kernels that take all the shared memory. Those can overlap with it only if
    // it asks for the same split between shared memory and L1 cache.
    bool leaves_room = false;
};

struct Launch {
    static constexpr size_t kMaxArgumentBytes = 2304;

    KernelHandle kernel;
    Grid grid;
    Signal signal;                     // as in the arguments
    const volatile uint32_t* awaited;  // for a launch that only waits for the host
    size_t argument_bytes;
    alignas(8) uint8_t arguments[kMaxArgumentBytes];
};

template <class Arguments>
Launch launch_of(const KernelHandle& kernel, const Grid& grid, const Arguments& arguments) {
    static_assert(sizeof arguments <= Launch::kMaxArgumentBytes && offsetof(Arguments, order) == 0);
    Launch launch;
    launch.kernel = kernel;
    launch.grid = grid;
    launch.signal = {};
    if constexpr (requires { arguments.signal; }) launch.signal = arguments.signal;
    launch.awaited = nullptr;
    launch.argument_bytes = sizeof arguments;
    memcpy(launch.arguments, &arguments, sizeof arguments);
    return launch;
}

}  // namespace spillway
