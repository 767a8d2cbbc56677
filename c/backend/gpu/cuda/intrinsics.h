// The intrinsics of kernels/device.h in CUDA and HIP, and the form that a kernel takes there: a struct whose
// members are a thread's variables and whose template arguments are its constants.
#pragma once

#include "backend/gpu/cuda/shim.h"
#include "backend/gpu/kernels/language.h"

#ifdef SPILLWAY_HIP
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#endif

#define DEVICE __device__ __forceinline__
#define OUT_OF_LINE static __device__ __noinline__
#define JOIN_TOKENS(a, b) a##b
#define JOIN(a, b) JOIN_TOKENS(a, b)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define UNROLLED_TWICE _Pragma("unroll 2")
// For loops that seldom go round twice: a kernel that runs once waits for every instruction that it has.
#define ROLLED _Pragma("unroll 1")
#define ATOMIC_ADD(shared_int, value) atomicAdd(&(shared_int), value)

// Shared memory, outside a kernel and within one.
#define SHARED __shared__
#define BLOCK_SHARED(Type, name, count) Type* const name = shared_array<Type, (count), __COUNTER__>()

// Each file has its own copy of the functions, as of the shared memory that they use.
#define DEVICE_CODE_BEGIN \
    namespace spillway {  \
    namespace {
#define DEVICE_CODE_END \
    }                   \
    }

#define KERNEL_BEGIN(name, Type)                                                              \
    namespace spillway::kernels {                                                             \
    namespace {                                                                               \
    template <int kConstant0 = 0, int kConstant1 = 0, int kConstant2 = 0, int kConstant3 = 0> \
    struct name {                                                                             \
        using Arguments = Type;                                                               \
        const Type& a;                                                                        \
        const DependentLaunch& dependency;                                                    \
        DEVICE void await_inputs() const { dependency.await(); }
#define CONSTANT(index, Type, name) static constexpr Type name = Type(kConstant##index)
#define LAUNCH_BOUNDS(threads, blocks) \
    static constexpr int kMostThreads = (threads), kLeastBlocksAtOnce = (blocks)
#define KERNEL_END \
    }              \
    ;              \
    }              \
    }

#include "backend/gpu/cuda/vectors.h"

#if SPILLWAY_AMD
#include "backend/gpu/cuda/amdgcn.h"
#else
#include "backend/gpu/nvidia/ptx.h"
#define MATRIX_CORES
#endif

namespace spillway {

// A warp is 32 threads, which fits any wavefront.
constexpr int kWarpSize = 32, kWarpsPerLane = 1;

// Whether a kernel may start before its inputs are ready, and so has time to ask for its weights.
constexpr bool kStartsEarly = SPILLWAY_NVIDIA;
constexpr bool kPrefetches = SPILLWAY_NVIDIA;  // whether `prefetch` does anything

DEVICE int thread_index() { return int(threadIdx.x); }
DEVICE int thread_count() { return int(blockDim.x); }
DEVICE int block_x() { return int(blockIdx.x); }
DEVICE int block_y() { return int(blockIdx.y); }
DEVICE int block_z() { return int(blockIdx.z); }
DEVICE int grid_x() { return int(gridDim.x); }
DEVICE int grid_y() { return int(gridDim.y); }

template <class Type, int kCount, int kWhich>
DEVICE Type* shared_array() {
    alignas(16) __shared__ Type values[kCount];
    return values;
}

// The first orders shared memory, and the second what the block has written anywhere.
DEVICE void barrier() { __syncthreads(); }
DEVICE void memory_barrier() { __syncthreads(); }
DEVICE bool block_any(bool vote) { return __syncthreads_or(vote); }

// The value of the thread whose index differs by `mask`. The whole warp must call it.
template <class T>
DEVICE T exchange(T value, int mask) {
#ifdef SPILLWAY_HIP
    return __shfl_xor(value, mask);
#else
    return __shfl_xor_sync(0xffffffff, value, mask);
#endif
}

// ---- GLSL's functions

template <class T>
DEVICE T min(T a, T b) {
    return b < a ? b : a;
}
template <class T>
DEVICE T max(T a, T b) {
    return a < b ? b : a;
}
DEVICE float min(float a, float b) { return fminf(a, b); }
DEVICE float max(float a, float b) { return fmaxf(a, b); }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float exp(float x) { return expf(x); }
DEVICE float exp2(float x) { return exp2f(x); }
DEVICE float sqrt(float x) { return sqrtf(x); }
DEVICE float inversesqrt(float x) { return rsqrtf(x); }
DEVICE int findLSB(int bits) { return __ffs(bits) - 1; }
DEVICE int findMSB(int bits) { return 31 - __clz(bits); }
DEVICE uint floatBitsToUint(float x) { return __float_as_uint(x); }

DEVICE vec2 unpackHalf2x16(uint pair) {
    return {__half2float(__ushort_as_half(uint16_t(pair))),
            __half2float(__ushort_as_half(uint16_t(pair >> 16)))};
}

// ---- Functions that GLSL lacks

// These two are rounded once, as on the CPU.
DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float exact_divide(float a, float b) { return a / b; }

DEVICE float quick_divide(float a, float b) { return __fdividef(a, b); }
DEVICE float quick_cos(float x) { return __cosf(x); }
DEVICE float quick_sin(float x) { return __sinf(x); }
DEVICE float log_one_plus(float x) { return log1pf(x); }

// Eight F16 values times the one whose bits are given.
DEVICE uvec4 scale_f16(uvec4 pairs, uint factor) {
    UNROLLED (i, 4) pairs[i] = multiply_f16_pairs(pairs[i], factor * 0x10001);
    return pairs;
}

// Always zero. On Vulkan the compiler cannot know that before `loaded` arrives, which keeps it from delaying
// each load until its use.
DEVICE uint zero_after(uint /*loaded*/) { return 0; }

// For host memory that may have changed since the kernel began.
DEVICE int load_fresh(const volatile int* p) { return *p; }
DEVICE int64_t load_fresh_long(const volatile int64_t* p) { return *p; }

// Eight nibbles as bytes of the table t0 to t3: the first four and the others, or the even and the odd ones.
constexpr bool kSplitsNibbles = SPILLWAY_AMD;

DEVICE uvec2 look_up_nibbles(uint codes, uint t0, uint t1, uint t2, uint t3) {
    constexpr uint kOnes = kSplitsNibbles ? 0x01010101 : 0x1111,
                   kOrder = kSplitsNibbles ? 0x03020100 : 0x3210;
    const auto look_up = [&](uint nibbles) {
        const uint low_bits = nibbles & 7 * kOnes;
        return pick_bytes(pick_bytes(t0, t1, low_bits), pick_bytes(t2, t3, low_bits),
                          (nibbles >> 1 & 4 * kOnes) | kOrder);
    };
    return {look_up(codes), look_up(codes >> (kSplitsNibbles ? 4 : 16))};
}

// ---- Ordering between kernels

// Every kernel starts with one of these, for programmatic dependent launch. It also keeps a kernel from
// ending before the previous one, so waiting for the last kernel of a level waits for the whole level.
struct DependentLaunch {
    bool waits;

    DEVICE explicit DependentLaunch(LaunchOrder order) : waits(order.waits) {
        if (kStartsEarly && !waits) let_next_kernel_start();
    }
    DEVICE void await() const {
        if (!kStartsEarly || !waits) return;
        await_previous_kernel();
        let_next_kernel_start();
    }
    DEVICE ~DependentLaunch() {
        if (kStartsEarly && threadIdx.x == 0 && blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y &&
            blockIdx.z + 1 == gridDim.z)
            await_previous_kernel();
    }
};

// The whole block calls this once it has written all that the host will read.
DEVICE void raise_signal(const Signal& signal) {
    if (!signal.word) return;
    __syncthreads();
    if (threadIdx.x > 0) return;
    __threadfence_system();  // this block's results reach the host before it counts as finished
    const unsigned last = gridDim.x * gridDim.y * gridDim.z - 1;
    if (last > 0 && atomicInc(signal.finished_blocks, last) < last) return;
    __threadfence();
    *static_cast<volatile uint*>(signal.word) = signal.value;
}

template <class Kernel>
static __global__ __launch_bounds__(Kernel::kMostThreads, Kernel::kLeastBlocksAtOnce) void run_kernel(
    const IN_PLACE typename Kernel::Arguments a) {
    const DependentLaunch dependency(a.order);
    Kernel thread = {a, dependency};
    thread.run();
}

template <class Kernel>
static KernelHandle handle_of() {
    return handle_of(run_kernel<Kernel>, Kernel::kMostThreads);
}

}  // namespace spillway
