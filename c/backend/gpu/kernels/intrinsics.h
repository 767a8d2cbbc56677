// The device's side of shim.h.
#pragma once

#include "backend/gpu/shim.h"
#include "format/encode.h"

#ifdef SPILLWAY_HIP
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#endif

#define DEVICE static __device__ __forceinline__

// For loops that seldom go round twice: a kernel that runs once waits for every instruction that it has.
#define ROLLED _Pragma("unroll 1")

#if SPILLWAY_NVIDIA
#include "backend/gpu/nvidia/ptx.h"
#endif

namespace spillway {

#if !SPILLWAY_NVIDIA
DEVICE void let_next_kernel_start() {}
DEVICE void await_previous_kernel() {}
DEVICE void is_global(const void*) {}
DEVICE void pin(uint&) {}
DEVICE void prefetch(const void*) {}
DEVICE uint bf16_pair(float low, float high) { return to_bf16(low) | uint(to_bf16(high)) << 16; }
DEVICE uint4 load_once(const uint8_t* p) { return *reinterpret_cast<const uint4*>(p); }
DEVICE uint pick_bytes(uint a, uint b, uint selector) { return __byte_perm(a, b, selector); }
DEVICE int dot_int8(uint a, uint b, int sum) {
#pragma unroll
    for (int bit = 0; bit < 32; bit += 8) sum += int8_t(a >> bit) * int8_t(b >> bit);
    return sum;
}
DEVICE void await_flag(const volatile uint32_t* flag) {
    while (*flag == 0) {
    }
    __threadfence_system();
}
#endif

// For host memory that may have changed since the kernel began.
template <class T>
DEVICE T load_fresh(const T* p) {
    return *static_cast<const volatile T*>(p);
}

struct ScalarMath {  // for the functions of device/arithmetic.h
    using Floats = float;
    using Ints = int32_t;
    DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
};

// The value of the thread whose index differs by `mask`, within a warp of 32, which fits any wavefront.
// The whole warp must call it.
template <class T>
DEVICE T exchange(T value, int mask) {
#ifdef SPILLWAY_HIP
    return __shfl_xor(value, mask);
#else
    return __shfl_xor_sync(0xffffffff, value, mask);
#endif
}

}  // namespace spillway
