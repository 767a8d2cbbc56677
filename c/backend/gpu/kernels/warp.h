// Threads working together: a warp of 32, or the whole block. Sums are taken in a fixed order.
#pragma once

#include "backend/gpu/kernels/intrinsics.h"
#include "backend/gpu/kernels/launch.h"

namespace spillway {

constexpr int kWarpSize = 32;
constexpr float kLog2E = 1.44269504f;

// One at the top of every kernel. A kernel does not end before the previous one, so to have waited for the
// last of a level is to have waited for all.
struct DependentLaunch {
    bool waits;

    __device__ explicit DependentLaunch(LaunchOrder order) : waits(order.waits) {
        if (!waits) let_next_kernel_start();
    }
    __device__ void await() const {
        if (!waits) return;
        await_previous_kernel();
        let_next_kernel_start();
    }
    __device__ ~DependentLaunch() {
        if (threadIdx.x == 0 && blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y &&
            blockIdx.z + 1 == gridDim.z)
            await_previous_kernel();
    }
};

// Over each `width` neighbours, a power of two.
template <class T>
DEVICE T warp_sum(T value, int width = kWarpSize) {
#pragma unroll
    for (int mask = width / 2; mask > 0; mask /= 2) value += exchange(value, mask);
    return value;
}

DEVICE float warp_max(float value, int width = kWarpSize) {
#pragma unroll
    for (int mask = width / 2; mask > 0; mask /= 2) value = fmaxf(value, exchange(value, mask));
    return value;
}

// Gives every thread the value of its lane's warp, or `none` if the block has fewer warps than that.
template <class T>
DEVICE T share_warps(T of_warp, T none) {
    __shared__ T values[kWarpSize];
    __syncthreads();  // the last call's values have been read
    if (threadIdx.x % kWarpSize == 0) values[threadIdx.x / kWarpSize] = of_warp;
    __syncthreads();
    return threadIdx.x % kWarpSize < blockDim.x / kWarpSize ? values[threadIdx.x % kWarpSize] : none;
}

template <class T>
DEVICE T block_sum(T value) {
    return warp_sum(share_warps(warp_sum(value), T(0)));
}

DEVICE float block_max(float value) { return warp_max(share_warps(warp_max(value), -INFINITY)); }

// The sum of the values of the threads before this one.
template <class T>
DEVICE T block_exclusive_scan(T value) {
    T before = 0;
#pragma unroll
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
        const T other = exchange(value, mask);
        if (threadIdx.x & mask) before += other;
        value += other;
    }
    const T of_warp = share_warps(value, T(0));
    return before + warp_sum(threadIdx.x % kWarpSize < threadIdx.x / kWarpSize ? of_warp : T(0));
}

// use(i, load(i)) for i = first, first + step, ... below end. The loads of a batch are in flight together,
// even though `use` may store; past the end they repeat the first.
template <int kBatch = 4, class Load, class Use>
DEVICE void in_batches(int first, int end, int step, const Load& load, const Use& use) {
#pragma unroll 1
    for (; first < end; first += kBatch * step) {
        decltype(load(0)) values[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; b++) values[b] = load(first + b * step < end ? first + b * step : first);
#pragma unroll
        for (int b = 0; b < kBatch; b++) {  // or the compiler would move each load to its use
            uint word;
#pragma unroll
            for (size_t at = 0; at < sizeof values[b] / 4 * 4 && kBatch > 1; at += 4) {
                memcpy(&word, reinterpret_cast<uint8_t*>(&values[b]) + at, 4);
                pin(word);
            }
        }
#pragma unroll
        for (int b = 0; b < kBatch; b++)
            if (first + b * step < end) use(first + b * step, values[b]);
    }
}

// By the whole block, once it has written all that the host will read.
DEVICE void raise(const Signal& signal) {
    if (!signal.word) return;
    __syncthreads();
    if (threadIdx.x > 0) return;
    __threadfence_system();  // this block's results reach the host before it counts as finished
    const unsigned last = gridDim.x * gridDim.y * gridDim.z - 1;
    if (last > 0 && atomicInc(signal.finished_blocks, last) < last) return;
    __threadfence();
    *signal.word = signal.value;
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
DEVICE float from_f16(uint bits) { return __half2float(__ushort_as_half(uint16_t(bits))); }

// The angle is a float, as on the CPU, but whole turns are taken off it in doubles.
DEVICE float2 cosine_and_sine(int position, float frequency) {
    constexpr double kTurn = 6.283185307179586;
    const double angle = float(position) * frequency;
    float2 both;
    __sincosf(float(fma(rint(angle * (1 / kTurn)), -kTurn, angle)), &both.y, &both.x);
    return both;
}

// Caches hold floats of 32 or 16 bits.
DEVICE float cached_value(const uint8_t* row, Format format, int col) {
    return format == Format::f32 ? reinterpret_cast<const float*>(row)[col]
                                 : from_f16(reinterpret_cast<const uint16_t*>(row)[col]);
}

DEVICE void set_cached_value(uint8_t* row, Format format, int col, float value) {
    if (format == Format::f32)
        reinterpret_cast<float*>(row)[col] = value;
    else
        reinterpret_cast<uint16_t*>(row)[col] = __half_as_ushort(__float2half_rn(value));
}

}  // namespace spillway
