// GLSL's vectors, as far as the kernels use them.
#pragma once

#include "format/decode.h"

namespace spillway {

template <class Value>
struct alignas(8) Two {
    Value x, y;

    Two() = default;
    DEVICE Two(Value first, Value second) : x(first), y(second) {}
    DEVICE Value operator[](int i) const { return i == 0 ? x : y; }
};

// An index must be a constant once loops are unrolled, or the vector leaves the registers.
template <class Value>
struct alignas(16) Four {
    Value x, y, z, w;

    Four() = default;
    DEVICE explicit Four(Value all) : x(all), y(all), z(all), w(all) {}
    DEVICE Four(Value first, Value second, Value third, Value fourth)
        : x(first), y(second), z(third), w(fourth) {}
    DEVICE Value& operator[](int i) { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
    DEVICE Value operator[](int i) const { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
};

using vec2 = Two<float>;
using uvec2 = Two<uint>;
using vec4 = Four<float>;
using uvec4 = Four<uint>;

DEVICE vec4 operator+(vec4 a, vec4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE vec4 operator*(vec4 a, vec4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE vec4 operator*(vec4 a, float b) { return a * vec4(b); }

}  // namespace spillway
