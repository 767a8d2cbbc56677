// With kernels/intrinsics.h, all that differs between CUDA and HIP. The rest of this folder is compiled as
// both, except for nvidia/, whose kernels are faster ways to the results of those in kernels/.
#pragma once

#include <cstdint>
#include <unordered_set>

#include "format/decode.h"

#ifdef SPILLWAY_HIP
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#define GPU_BACKEND Backend::hip
using GpuProperties = hipDeviceProp_t;
#define gpu_allocate_pinned(p, bytes) hipHostMalloc(p, bytes, hipHostMallocCoherent)
#define gpu_free_pinned hipHostFree
#define gpu_instantiate(executable, graph) hipGraphInstantiate(executable, graph, nullptr, nullptr, 0)
#define IN_PLACE
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#define GPU_BACKEND Backend::cuda
using GpuProperties = cudaDeviceProp;
#define gpu_allocate_pinned(p, bytes) cudaHostAlloc(p, bytes, cudaHostAllocMapped)
#define gpu_free_pinned cudaFreeHost
#define gpu_instantiate(executable, graph) cudaGraphInstantiateWithFlags(executable, graph, 0)
#define IN_PLACE __grid_constant__  // a kernel's arguments are indexed where they lie, not copied
#endif

// A CUDA build can take the branches that HIP takes, so that they can be tested on an NVIDIA card.
#if !defined(SPILLWAY_HIP) && !defined(SPILLWAY_PORTABLE)
#define SPILLWAY_NVIDIA 1
#else
#define SPILLWAY_NVIDIA 0
#endif

namespace spillway {

constexpr bool kHasNvidiaKernels = SPILLWAY_NVIDIA;

struct Queue {
    GPU(Stream_t) stream = nullptr;
    bool overlaps = false;                                  // a kernel may start while the one before it runs
    mutable std::unordered_set<const void*> prepared = {};  // kernels
};

struct Grid {
    dim3 blocks;
    int threads;
    int shared_bytes = 0;  // only in nvidia/
    // It runs just before kernels that take all the shared memory. Those can start beside it only if it asks
    // for the same small L1 cache.
    bool leaves_room = false;
};

#ifndef SPILLWAY_HIP
// Allows it all the shared memory that every card has. If that fails, so does the launch.
inline void prepare_kernel(const void* kernel, const Grid& grid) {
    constexpr int kMostSharedBytes = 99 << 10;
    cudaFuncAttributes attributes = {};
    (void)cudaFuncGetAttributes(&attributes, kernel);
    (void)cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMostSharedBytes - int(attributes.sharedSizeBytes));
    if (grid.leaves_room)
        (void)cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
}
#endif

template <class Arguments>
GPU(Error_t)
start_kernel(const Queue& queue, void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments) {
#ifdef SPILLWAY_HIP
    void* pointers[] = {const_cast<Arguments*>(&arguments)};
    return hipLaunchKernel(reinterpret_cast<const void*>(kernel), grid.blocks, dim3(grid.threads), pointers,
                           0, queue.stream);
#else
    const auto* address = reinterpret_cast<const void*>(kernel);
    if ((grid.shared_bytes > 0 || grid.leaves_room) && queue.prepared.insert(address).second)
        prepare_kernel(address, grid);
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {grid.blocks,  dim3(grid.threads), size_t(grid.shared_bytes),
                                       queue.stream, &overlap,           queue.overlaps};
    return cudaLaunchKernelEx(&config, kernel, arguments);
#endif
}

}  // namespace spillway
