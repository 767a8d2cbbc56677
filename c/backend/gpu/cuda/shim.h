// With intrinsics.h, all that differs between CUDA and HIP.
#pragma once

#include <cstdint>

#include "backend/gpu/kernels/language.h"

#ifdef SPILLWAY_HIP
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#define GPU_BACKEND Backend::hip
using GpuProperties = hipDeviceProp_t;
#define gpu_allocate_pinned(p, bytes) hipHostMalloc(p, bytes, hipHostMallocCoherent)
#define gpu_free_pinned hipHostFree
#define gpu_instantiate(executable, graph) hipGraphInstantiate(executable, graph, nullptr, nullptr, 0)
#define IN_PLACE
#define SPILLWAY_AMD 1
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

#ifndef SPILLWAY_AMD
#define SPILLWAY_AMD 0
#endif

// A CUDA build can run only the kernels that HIP and Vulkan run, so that they can be timed on an NVIDIA card.
#if !SPILLWAY_AMD && !defined(SPILLWAY_PORTABLE)
#define SPILLWAY_NVIDIA 1
#else
#define SPILLWAY_NVIDIA 0
#endif

namespace spillway {

constexpr int kMostSharedBytes = 99 << 10;  // that every NVIDIA card lets a block have
constexpr int kHopperSharedBytes = 227 << 10;

struct KernelShape {
    dim3 blocks;
    int threads, shared_bytes;
    GPU(Stream_t) stream;
    bool starts_early;
};

struct KernelHandle {
    const void* function;
    GPU(Error_t) (*start)(const void* function, const KernelShape& shape, const void* arguments);
    int most_threads;  // as the host's compiler sees them
};

template <class Arguments>
GPU(Error_t)
start_kernel(const void* function, const KernelShape& shape, const void* arguments) {
#ifdef SPILLWAY_HIP
    void* pointers[] = {const_cast<void*>(arguments)};
    return hipLaunchKernel(function, shape.blocks, dim3(shape.threads), pointers, 0, shape.stream);
#else
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {
        shape.blocks, dim3(shape.threads), size_t(shape.shared_bytes), shape.stream,
        &overlap,     shape.starts_early};
    return cudaLaunchKernelEx(&config, reinterpret_cast<void (*)(Arguments)>(const_cast<void*>(function)),
                              *static_cast<const Arguments*>(arguments));
#endif
}

template <class Arguments>
KernelHandle handle_of(void (*function)(Arguments), int most_threads = 0) {
    return {reinterpret_cast<const void*>(function), start_kernel<Arguments>, most_threads};
}

// Only Vulkan compiles a kernel for constants that are found at run time.
inline KernelHandle narrowed(KernelHandle kernel, int, int) { return kernel; }

}  // namespace spillway
