// Reductions and element-wise functions over one row of floats.
#pragma once

#include "backend/cpu/simd/vector.h"

namespace spillway {
namespace {

// exp(x) = power * (1 + rest), good to about one unit in the last place. Below -87 it gives exactly 0,
// which spares later arithmetic the denormals. A NaN stays one.
struct Exponential {
    Floats power, rest;
};

INLINE Exponential exponential(Floats x) {
    constexpr float kRounder = 0x1.8p23f, kLog2E = 1.44269504f, kLn2High = 0.693359375f,
                    kLn2Low = -2.12194440e-4f;
    const Ints vanishes = x < -87.0f;
    x = vanishes ? Floats{} : x > 88.0f ? splat(88.0f) : x;
    const Floats rounded = fused(x, splat(kLog2E), splat(kRounder)), n = rounded - kRounder;
    const Floats r = fused(n, splat(-kLn2Low), fused(n, splat(-kLn2High), x));
    constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f};
    Floats series = splat(1.0f / 5040);
    UNROLLED (i, 6) series = fused(series, r, splat(kTaylor[i]));
    const Ints exponent = (Ints(rounded) & 0x1ff) + 127;  // unmasked, a NaN would overflow
    return {Floats(shift_left(exponent, 23) & ~vanishes), series * r};
}

INLINE Floats exp_lanes(Floats x) {
    const Exponential e = exponential(x);
    return fused(e.power, e.rest, e.power);
}

INLINE Floats sigmoid_lanes(Floats x) { return 1.0f / (1.0f + exp_lanes(-x)); }

// cap * tanh(x / cap), by way of exp - 1, which keeps small values accurate.
INLINE Floats soft_cap(Floats x, float cap) {
    if (cap == 0) return x;
    const Exponential e = exponential(x * (2 / cap));
    const Floats less_one = fused(e.power, e.rest, e.power - 1.0f);
    return less_one / (less_one + 2.0f) * cap;
}

// body(i, count) for each vector of a row; count is a constant in all but the last call.
template <class Body>
INLINE void for_vectors(int64_t n, const Body& body) {
    int64_t i = 0;
    for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
    if (i < n) body(i, n - i);
}

inline float row_dot(const float* a, const float* b, int64_t n) {
    Floats sums[4] = {};
    for (; n >= 4 * kLanes; n -= 4 * kLanes, a += 4 * kLanes, b += 4 * kLanes)
        UNROLLED (v, 4) sums[v] = fused(load(a + v * kLanes), load(b + v * kLanes), sums[v]);
    Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for_vectors(n,
                [&](int64_t i, int64_t count) { sum = fused(load(a + i, count), load(b + i, count), sum); });
    return sum_lanes(sum);
}

inline float row_max(const float* x, int64_t n) {
    Floats best = splat(-__builtin_inff());
    for_vectors(n, [&](int64_t i, int64_t count) {
        const Floats v = load(x + i, count);
        best = ((v > best) & (lane_numbers() < int(count))) ? v : best;
    });
    float top = best[0];
    UNROLLED (i, kLanes) top = best[i] > top ? best[i] : top;
    return top;
}

inline float row_exp(float* x, int64_t n, float shift) {
    Floats sum = {};
    for_vectors(n, [&](int64_t i, int64_t count) {
        const Floats e = exp_lanes(load(x + i, count) - shift);
        store(x + i, e, count);
        sum += lane_numbers() < int(count) ? e : Floats{};
    });
    return sum_lanes(sum);
}

inline void row_sigmoid(float* x, int64_t n) {
    for_vectors(n, [&](int64_t i, int64_t count) { store(x + i, sigmoid_lanes(load(x + i, count)), count); });
}

inline void row_gate(float* y, const float* gate, int64_t n) {
    for_vectors(n, [&](int64_t i, int64_t count) {
        store(y + i, load(y + i, count) * sigmoid_lanes(load(gate + i, count)), count);
    });
}

inline void row_activate(float* gate, const float* up, int64_t n, float gate_cap, float up_cap, float limit) {
    const Floats bound = splat(limit == 0 ? __builtin_inff() : limit);
    for_vectors(n, [&](int64_t i, int64_t count) {
        Floats g = load(gate + i, count), u = load(up + i, count);
        g = g > bound ? bound : g;
        u = u > bound ? bound : u < -bound ? -bound : u;
        store(gate + i, soft_cap(g, gate_cap) * sigmoid_lanes(g) * soft_cap(u, up_cap), count);
    });
}

inline void row_to_f16(uint8_t* y, const float* x, int64_t n) {
    for_vectors(n, [&](int64_t i, int64_t count) {
        uint8_t narrow[2 * kLanes];
        narrow_f16(narrow, load(x + i, count));
        __builtin_memcpy(y + 2 * i, narrow, size_t(2 * count));
    });
}

}  // namespace
}  // namespace spillway
