// How the CPU rounds and adds when it multiplies an expert. A GPU that does the same gives the same bits, so
// it then makes no difference to an answer which of the two had the expert.
#pragma once

#include "device/expert.h"

namespace spillway {

// A row's terms are dealt to `lanes` running sums, each of which takes its terms in order by fused
// multiply-adds. Lane l of L has these terms:
enum class Terms : uint8_t {
    unknown,      // no GPU can follow this kernel
    singles,      // column l of every L
    pairs,        // columns 2l + 1 and 2l of every 2L
    block_pairs,  // FP8 codes, unscaled: pairs of a block of 128 columns, whose sum is then scaled
    // The l-th 16 bytes of every 16 L bytes of codes, as one exact integer. Inputs are rounded to int8, with
    // a step for each 32.
    integer_groups,
};

// After each `chunk_cols` columns the lanes are added in a tree, and that is added to the row's total.
struct Arithmetic {
    Terms terms = Terms::unknown;
    bool rounds_to_bf16 = false;  // the inputs
    uint8_t lanes = 0;
    int32_t chunk_cols = 0;
};

struct ExpertArithmetic {
    Arithmetic up, down;  // the gate's is up's
};

inline bool gpu_can_follow(const Arithmetic& arithmetic, const Weight& w) {
    if (arithmetic.terms == Terms::integer_groups) return w.cols % kGroupCols == 0;
    return arithmetic.terms == Terms::singles || (arithmetic.terms != Terms::unknown && w.cols % 2 == 0);
}

inline bool gpu_can_follow(const ExpertArithmetic& arithmetic, const Expert& e) {
    return e.gate.format == e.up.format && gpu_can_follow(arithmetic.up, e.up) &&
           gpu_can_follow(arithmetic.down, e.down);
}

// ---- Element-wise functions, for a vector of the CPU or a GPU's single value. `Math` names the types
// Floats and Ints, and gives `fused`, a multiply-add.

#define SHARED_INLINE [[gnu::always_inline]] SHARED_FUNCTION

// Adding it to a small float leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// What multiplies a group of inputs before they are rounded to int8, given their largest magnitude.
SHARED_INLINE float int8_multiplier(float largest) { return largest > 1e-30f ? 127 / largest : 0; }

template <class Math>
struct Exponential {  // power * (1 + rest)
    typename Math::Floats power, rest;
};

// Good to about one unit in the last place. Below -87 it gives exactly 0, which spares later arithmetic the
// denormals. A NaN stays one.
template <class Math, class Floats = typename Math::Floats>
SHARED_INLINE Exponential<Math> exponential(Floats x) {
    using Ints = typename Math::Ints;
    constexpr float kLog2OfE = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f};
    const Floats zero = {};
    const auto vanishes = x < -87.0f;
    x = vanishes ? zero : x > 88.0f ? 88.0f - zero : x;
    const Floats rounded = Math::fused(x, kLog2OfE - zero, kRounder - zero), n = rounded - kRounder;
    const Floats r = Math::fused(n, -kLn2Low - zero, Math::fused(n, -kLn2High - zero, x));
    Floats series = 1.0f / 5040 - zero;
    for (const float coefficient : kTaylor) series = Math::fused(series, r, coefficient - zero);
    const Ints exponent =
        ((__builtin_bit_cast(Ints, rounded) & 0xff) + 127) & 0xff;  // a NaN must not overflow
    return {vanishes ? zero : __builtin_bit_cast(Floats, exponent << 23), series * r};
}

template <class Math, class Floats = typename Math::Floats>
SHARED_INLINE Floats exp_of(Floats x) {
    const Exponential<Math> e = exponential<Math>(x);
    return Math::fused(e.power, e.rest, e.power);
}

template <class Math, class Floats = typename Math::Floats>
SHARED_INLINE Floats sigmoid_of(Floats x) {
    return 1.0f / (1.0f + exp_of<Math>(-x));
}

// cap * tanh(x / cap), by way of exp - 1, which keeps small values accurate.
template <class Math, class Floats = typename Math::Floats>
SHARED_INLINE Floats soft_cap(Floats x, float cap) {
    if (cap == 0) return x;
    const Exponential<Math> e = exponential<Math>(x * (2 / cap));
    const Floats less_one = Math::fused(e.power, e.rest, e.power - 1.0f);
    return less_one / (less_one + 2.0f) * cap;
}

template <class Floats>
SHARED_INLINE void apply_limit(Floats& g, Floats& u, float limit) {
    const Floats bound = (limit == 0 ? __builtin_huge_valf() : limit) - Floats{};
    g = g > bound ? bound : g;
    u = u > bound ? bound : u < -bound ? -bound : u;
}

template <class Math, class Floats = typename Math::Floats>
SHARED_INLINE Floats activate(Floats g, Floats u, const Activation& activation) {
    apply_limit(g, u, activation.limit);
    return soft_cap<Math>(g, activation.gate_cap) * sigmoid_of<Math>(g) *
           soft_cap<Math>(u, activation.up_cap);
}

}  // namespace spillway
