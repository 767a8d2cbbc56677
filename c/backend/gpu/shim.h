// All that differs between CUDA and HIP. The rest of this folder is compiled as both.
#pragma once

#include <cstdint>

#include "format/decode.h"

#ifdef __HIPCC__
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#define GPU_BACKEND Backend::hip
using GpuProperties = hipDeviceProp_t;
#define gpu_allocate_pinned(p, bytes) hipHostMalloc(p, bytes, hipHostMallocCoherent)
#define gpu_free_pinned hipHostFree
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#define GPU_BACKEND Backend::cuda
using GpuProperties = cudaDeviceProp;
#define gpu_allocate_pinned(p, bytes) cudaHostAlloc(p, bytes, cudaHostAllocMapped)
#define gpu_free_pinned cudaFreeHost
#endif

#define DEVICE static __device__ __forceinline__

namespace spillway {

struct Queue {
    GPU(Stream_t) stream = nullptr;
    bool overlaps = false;  // a kernel may start while the one before it drains
};

// A kernel must call await_previous_kernel, or wait in its own way, before it touches what that one writes.
template <class Arguments>
GPU(Error_t)
launch(const Queue& queue, void (*kernel)(Arguments), dim3 blocks, int threads, const Arguments& arguments) {
#ifdef __HIPCC__
    hipLaunchKernelGGL(kernel, blocks, dim3(threads), 0, queue.stream, arguments);
    return hipGetLastError();
#else
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {blocks, dim3(threads), 0, queue.stream, &overlap, queue.overlaps};
    return cudaLaunchKernelEx(&config, kernel, arguments);
#endif
}

// Hopper and later can; `compiled_for` is the architecture of the code that the device will run.
inline bool kernels_can_overlap(int compiled_for) {
#ifdef __HIPCC__
    return compiled_for < 0;
#else
    return compiled_for >= 90;
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    cudaTriggerProgrammaticLaunchCompletion();
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
    let_next_kernel_start();
}

// The value of the thread whose index differs by `mask`. Teams of up to 32 threads fit any wavefront.
template <class T>
DEVICE T exchange(T value, int mask) {
#ifdef __HIPCC__
    return __shfl_xor(value, mask);
#else
    return __shfl_xor_sync(0xffffffff, value, mask);
#endif
}

// sum + the dot product of four signed bytes.
DEVICE int byte_dot(int a, int b, int sum) {
#ifdef __CUDA_ARCH__
    return __dp4a(a, b, sum);
#else
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
#endif
}

// e2m1_doubled of the codes in the four low nibbles, a byte each.
DEVICE int e2m1_bytes(uint codes) {
#ifdef __CUDA_ARCH__
    // prmt picks a byte by a nibble's low bits, and gives its sign instead if bit 3 is set: here, zero.
    constexpr auto four = [](uint first) {
        return uint(e2m1_doubled(first) | e2m1_doubled(first + 1) << 8 | e2m1_doubled(first + 2) << 16 |
                    e2m1_doubled(first + 3) << 24);
    };
    uint positive, negative;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(positive) : "r"(four(0)), "r"(four(4)), "r"(codes));
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(negative) : "r"(four(0)), "r"(four(4)), "r"(codes ^ 0x88888888));
    return int((positive + 0x80808080 - negative) ^ 0x80808080);  // the top bits stop borrows
#else
    uint bytes = 0;
    for (int i = 0; i < 4; i++) bytes |= uint(e2m1_doubled(codes >> 4 * i) & 255) << 8 * i;
    return int(bytes);
#endif
}

// For weights, which are read once and should not push the inputs out of the L1 cache.
DEVICE uint4 load_once(const uint8_t* p) {
#ifdef __CUDA_ARCH__
    uint4 v;
    asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(p));
    return v;
#else
    return *reinterpret_cast<const uint4*>(p);
#endif
}

}  // namespace spillway
