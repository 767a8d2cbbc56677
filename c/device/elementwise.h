// The element-wise functions that every device computes to the same bits. They are written in the subset of C
// that the GPU kernels use. `Lanes` is a SIMD vector on the CPU, and one float on a GPU. The file that
// includes this one must first define, in the same namespace:
//   Lanes, and LANES_FUNCTION to declare a function of them
//   splat(x), fused(a, b, c) and exact_divide(a, b)
//   power_of_two(n + kRounder) = 2^n

struct Exponential {  // power * (1 + rest)
    Lanes power, rest;
};

// Good to about one unit in the last place. Below -87 it gives exactly 0, which keeps slow denormals out of
// later arithmetic. A NaN stays a NaN.
LANES_FUNCTION Exponential exponential(Lanes given) {
    const float kLog2OfE = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    const Lanes x = given < -87.0f ? splat(0.0f) : given > 88.0f ? splat(88.0f) : given;
    const Lanes rounded = fused(x, splat(kLog2OfE), splat(kRounder)), n = rounded - kRounder;
    const Lanes r = fused(n, splat(-kLn2Low), fused(n, splat(-kLn2High), x));
    Lanes series = fused(splat(1.0f / 5040.0f), r, splat(1.0f / 720.0f));
    series = fused(series, r, splat(1.0f / 120.0f));
    series = fused(series, r, splat(1.0f / 24.0f));
    series = fused(series, r, splat(1.0f / 6.0f));
    series = fused(series, r, splat(0.5f));
    series = fused(series, r, splat(1.0f));
    const Exponential e = {given < -87.0f ? splat(0.0f) : power_of_two(rounded), series * r};
    return e;
}

LANES_FUNCTION Lanes exp_lanes(Lanes x) {
    const Exponential e = exponential(x);
    return fused(e.power, e.rest, e.power);
}

LANES_FUNCTION Lanes sigmoid_lanes(Lanes x) { return exact_divide(splat(1.0f), 1.0f + exp_lanes(-x)); }

// cap * tanh(x / cap), by way of exp - 1, which keeps small values accurate.
LANES_FUNCTION Lanes soft_cap(Lanes x, float cap) {
    if (cap == 0.0f) return x;
    const Exponential e = exponential(x * exact_divide(splat(2.0f), splat(cap)));
    const Lanes less_one = fused(e.power, e.rest, e.power - 1.0f);
    return exact_divide(less_one, less_one + 2.0f) * cap;
}

LANES_FUNCTION Lanes limit_gate(Lanes g, float limit) {
    const Lanes bound = splat(limit == 0.0f ? INFINITY : limit);
    return g > bound ? bound : g;
}

LANES_FUNCTION Lanes limit_up(Lanes u, float limit) { return -limit_gate(-limit_gate(u, limit), limit); }

LANES_FUNCTION Lanes activate(Lanes gate, Lanes up, Activation activation) {
    const Lanes g = limit_gate(gate, activation.limit), u = limit_up(up, activation.limit);
    return soft_cap(g, activation.gate_cap) * sigmoid_lanes(g) * soft_cap(u, activation.up_cap);
}
