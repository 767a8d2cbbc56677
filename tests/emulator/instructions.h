// What the instructions compute that NVIDIA's and AMD's GPUs have in common.
#pragma once

#include "format/encode.h"

namespace spillway {

inline void let_next_kernel_start() {}
inline void await_previous_kernel() {}
inline void is_global(const void*) {}
inline void prefetch(const void*) {}
inline uvec4 load_once(const uint8_t* p) { return *reinterpret_cast<const uvec4*>(p); }

inline int dot_int8(uint a, uint b, int sum) {
    for (int bit = 0; bit < 32; bit += 8) sum += int8_t(a >> bit) * int8_t(b >> bit);
    return sum;
}

inline uint f16_pair(float low, float high) { return to_f16(low) | uint(to_f16(high)) << 16; }
inline uint multiply_f16_pairs(uint a, uint b) {
    return f16_pair(f16(a) * f16(b), f16(a >> 16) * f16(b >> 16));
}

inline void await_flag(const volatile uint32_t* flag) {
    if (*flag == 0) emulator::stall();
}

}  // namespace spillway
