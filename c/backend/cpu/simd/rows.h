// Reductions and element-wise functions over one row of floats.
#pragma once

#include <cmath>

#include "backend/cpu/simd/vector.h"

namespace spillway {
namespace {

using Lanes = Floats;
#define LANES_FUNCTION INLINE
INLINE Floats exact_divide(Floats a, Floats b) { return a / b; }

INLINE Floats power_of_two(Floats rounded) {
    const Ints exponent =
        ((__builtin_bit_cast(Ints, rounded) & 0xff) + 127) & 0xff;  // a NaN must not overflow
    return __builtin_bit_cast(Floats, exponent << 23);
}

#include "device/elementwise.h"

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

inline void row_activate(float* gate, const float* up, int64_t n, const Activation& activation) {
    for_vectors(n, [&](int64_t i, int64_t count) {
        store(gate + i, activate(load(gate + i, count), load(up + i, count), activation), count);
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
