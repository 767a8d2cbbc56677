// The sampler's passes over a whole row. device/sample.h defines their arithmetic.
#pragma once

#include "backend/cpu/simd/rows.h"
#include "device/sample.h"

namespace spillway {
namespace {

// Lanes past the end repeat the first value.
INLINE Floats load_or_first(const float* x, int64_t count) {
    return count >= kLanes ? load(x) : lane_numbers() < int(count) ? load(x, count) : splat(*x);
}

inline ValueRange row_range(const float* x, int64_t n) {
    Floats low = splat(*x), high = low;
    Ints damaged = {};
    for_vectors(n, [&](int64_t i, int64_t count) {
        const Floats v = load_or_first(x + i, count);
        low = v < low ? v : low;
        high = v > high ? v : high;
        damaged |= Ints(v * 0.0f) & INT32_MAX;
    });
    ValueRange range = {low[0], high[0], true};
    UNROLLED (i, kLanes)
        range = {low[i] < range.low ? low[i] : range.low, high[i] > range.high ? high[i] : range.high,
                 range.is_finite && damaged[i] == 0};
    return range;
}

inline void row_forbid(float* x, const uint32_t* allowed, int64_t n) {
    for_vectors(n, [&](int64_t i, int64_t count) {
        const Ints bits =
            (Ints{} + int32_t(allowed[i / 32] >> i % 32)) & Ints((Bits{} + 1) << Bits(lane_numbers()));
        store(x + i, bits != 0 ? load(x + i, count) : splat(-__builtin_inff()), count);
    });
}

inline void row_weigh(float* weights, const float* logits, int64_t n, float best, float scale) {
    for_vectors(n, [&](int64_t i, int64_t count) {
        Floats depth = (best - load_or_first(logits + i, count)) * scale;
        depth = depth < kMaxDepth ? depth : splat(kMaxDepth);
        const Ints whole = __builtin_convertvector(depth, Ints);
        const Floats fraction = depth - to_floats(whole);
        Floats series = splat(kHalvingSeries[0]);
        UNROLLED (term, 5) series = series * fraction + kHalvingSeries[term + 1];
        store(weights + i, Floats(Ints(series) + shift_left(kTopWeightBits - whole, 23)), count);
    });
}

// A lane's 32-bit sum may wrap. A second sum, of the masses' upper 16 bits, recovers what it lost.
inline int64_t row_mass(const float* weights, int64_t n, float threshold) {
    Bits wrapped = {}, high = {};
    for_vectors(n, [&](int64_t i, int64_t count) {
        const Floats w = load(weights + i, count);
        const auto mass = Bits(__builtin_convertvector(w >= threshold ? w + 0.5f : Floats{}, Ints));
        wrapped += mass;
        high += mass >> 16;
    });
    int64_t total = 0;
    UNROLLED (i, kLanes) total += (int64_t(high[i]) << 16) + (wrapped[i] - (high[i] << 16));
    return total;
}

inline int64_t row_keep_between(float* kept, const float* x, int64_t n, float low, float high) {
    constexpr int64_t kRun = 4 * kLanes;
    int64_t total = 0;
    for (int64_t first = 0; first < n; first += kRun) {
        if (first + kRun <= n) {
            Ints inside = {};
            UNROLLED (v, 4) {
                const Floats values = load(x + first + v * kLanes);
                inside = values >= low ? values <= high ? Ints{} + 1 : inside : inside;
            }
            if (sum_lanes(to_floats(inside)) == 0) continue;
        }
        for (int64_t i = first; i < least(n, first + kRun); i++) {
            const float value = kept[total] = x[i];
            total += (value >= low) & (value <= high);
        }
    }
    return total;
}

}  // namespace
}  // namespace spillway
