// What every kernel's functions are written with. Each language supplies its intrinsics under the same names.
#ifndef SPILLWAY_KERNELS_DEVICE_H
#define SPILLWAY_KERNELS_DEVICE_H

#include "backend/gpu/kernels/language.h"

#ifdef __cplusplus
#include "backend/gpu/cuda/intrinsics.h"
#else
#include "backend/gpu/vulkan/intrinsics.glsl"
#endif

DEVICE_CODE_BEGIN

CONST float kLog2E = 1.44269504f;

#define Lanes float
#define LANES_FUNCTION DEVICE
DEVICE float splat(float x) { return x; }
DEVICE float power_of_two(float rounded) { return e8m0((floatBitsToUint(rounded) + 127u) & 255u); }
#include "device/elementwise.h"

// ---- Threads working together: a warp, or the whole block. Sums are taken in a fixed order.

DEVICE int lane_index() { return thread_index() & (kWarpSize - 1); }
DEVICE int warp_index() { return int(uint(thread_index()) / uint(kWarpSize)); }
DEVICE int warp_count() { return int(uint(thread_count()) / uint(kWarpSize)); }

#define Value float
#include "backend/gpu/kernels/sums.h"
#define Value int
#include "backend/gpu/kernels/sums.h"

// Over each `width` neighbours, a power of two.
DEVICE float warp_max(float value, int width) {
    UNROLLED (step, 5)
        if (16 >> step < width) value = max(value, exchange(value, 16 >> step));
    return value;
}

DEVICE float block_max(float value) {
    share_warps(warp_max(value, kWarpSize));
    float top = -INFINITY;
    UNROLLED (i, kWarpsPerLane) top = max(top, of_warp(i * kWarpSize + lane_index(), top));
    return warp_max(top, kWarpSize);
}

// ---- Arithmetic

// By the bits, since a shader's compiler may take every float to be finite.
DEVICE bool is_finite(float x) { return (floatBitsToUint(x) & 0x7f800000u) != 0x7f800000u; }

DEVICE float sigmoid(float x) { return quick_divide(1.0f, 1.0f + exp(-x)); }
DEVICE float softplus(float x) { return x > 20.0f ? x : log_one_plus(exp(x)); }

DEVICE float add_dot(vec4 a, vec4 b, float sum) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

DEVICE vec4 multiply_add(vec4 a, float b, vec4 c) {
    return vec4(fma(a.x, b, c.x), fma(a.y, b, c.y), fma(a.z, b, c.z), fma(a.w, b, c.w));
}

DEVICE float sum_of(vec4 v) { return (v.x + v.y) + (v.z + v.w); }
DEVICE float max_of(vec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }

// 1 / sqrt(mean + eps)
DEVICE float inverse_rms(float squares, int count, float eps) {
    return inversesqrt(quick_divide(squares, float(count)) + eps);
}

// The angle is a float, as on the CPU. It is reduced modulo 2 pi in fixed point, where whole revolutions
// overflow and drop out exactly.
DEVICE vec2 cosine_and_sine(int position, float frequency) {
    const uint64_t kTurnsPerRadian = 0x28be60db9391054aul;  // times 2^64
    const float angle = float(position) * frequency;
    const uint bits = floatBitsToUint(abs(angle));
    const int shift = int(bits >> 23) - 150;
    const uint64_t unit = shift >= 0 ? kTurnsPerRadian << min(shift, 63) : kTurnsPerRadian >> min(-shift, 63);
    const int turns = int(uint(uint64_t((bits & 0x7fffffu) | 0x800000u) * unit >> 32));
    const float left = float(turns) * (angle < 0.0f ? -1.4629180792671596e-9f : 1.4629180792671596e-9f);
    return vec2(quick_cos(left), quick_sin(left));
}

// ---- Memory

POINTER(Vec4s, vec4, 16);
POINTER(Uvec4s, uvec4, 16);
POINTER(Vec2s, vec2, 8);
POINTER(Uvec2s, uvec2, 8);

// Four values from any address. Those from `count` on read as zero, and are not written.
DEVICE vec4 load_some(Floats p, int at, int count) {
    vec4 v = vec4(0.0f);
    UNROLLED (i, 4)
        if (at + i < count) v[i] = AT(p, at + i);
    return v;
}

DEVICE void store_some(Floats p, int at, int count, vec4 v) {
    UNROLLED (i, 4)
        if (at + i < count) AT(p, at + i) = v[i];
}

// By the whole block. Either side may be the host's memory.
DEVICE void copy_floats(Floats to, Floats from, int count) {
    const int kBatch = 8;
    ROLLED for (int first = thread_index(); first < count; first += kBatch * thread_count()) {
        int words[kBatch];
        UNROLLED (b, kBatch)
            words[b] =
                first + b * thread_count() < count ? load_fresh(Ints(from) + first + b * thread_count()) : 0;
        UNROLLED (b, kBatch)
            if (first + b * thread_count() < count) AT(Ints(to), first + b * thread_count()) = words[b];
    }
}

DEVICE uint low_halves(uint a, uint b) { return (a & 0xffffu) | b << 16; }
DEVICE uint high_halves(uint a, uint b) { return a >> 16 | (b & 0xffff0000u); }

// Eight floats as 16-bit ones, in their order.
DEVICE uvec4 narrow_eight(vec4 low, vec4 high) {
    return uvec4(f16_pair(low.x, low.y), f16_pair(low.z, low.w), f16_pair(high.x, high.y),
                 f16_pair(high.z, high.w));
}

// Caches hold floats of 32 or 16 bits.
DEVICE float cached_value(Address row, Format format, int col) {
    return format == kF32 ? AT(Floats(row), col) : unpackHalf2x16(uint(AT(Halves(row), col))).x;
}

DEVICE void set_cached_value(Address row, Format format, int col, float value) {
    if (format == kF32)
        AT(Floats(row), col) = value;
    else
        AT(Halves(row), col) = uint16_t(f16_pair(value, 0.0f));
}

DEVICE_CODE_END
#endif
