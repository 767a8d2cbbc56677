// Counter-based random numbers: the n-th value of a stream needs none of the earlier ones.
#pragma once

#include <cstdint>

namespace spillway {

// SplitMix64's output function.
constexpr uint64_t scramble(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

constexpr uint64_t random_bits(uint64_t seed, uint64_t counter) {
    return scramble(scramble(seed) + (counter + 1) * 0x9e3779b97f4a7c15);
}

// Uniform in [0, 1).
constexpr double random_unit(uint64_t seed, uint64_t counter) {
    return double(random_bits(seed, counter) >> 11) * 0x1p-53;
}

}  // namespace spillway
