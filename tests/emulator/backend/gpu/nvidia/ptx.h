// What the instructions of the real ptx.h compute, Hopper's aside.
#pragma once

#include "instructions.h"

namespace spillway {

inline void pin(uint&) {}
inline void meet_anywhere() { __syncthreads(); }

inline uint pick_bytes(uint a, uint b, uint selector) {
    uint picked = 0;
    for (int i = 0; i < 4; i++) {
        const auto byte = uint8_t((uint64_t(b) << 32 | a) >> (selector & 7) * 8);
        picked |= (selector & 8 ? (byte & 128 ? 255U : 0U) : byte) << 8 * i;
        selector >>= 4;
    }
    return picked;
}

inline uint fma_bf16_pairs(uint a, uint b, uint c) {
    const auto half = [&](int bit) { return to_bf16(fmaf(bf16(a >> bit), bf16(b >> bit), bf16(c >> bit))); };
    return half(0) | uint(half(16)) << 16;
}

inline uint bf16_pair(float low, float high) { return to_bf16(low) | uint(to_bf16(high)) << 16; }

inline float quick_logistic(float x) { return 1 / (1 + exp2f(x)); }

void mma_bf16(float (&c)[4], const uint (&a)[4], uint b0, uint b1);
void mma_f16(float (&c)[4], const uint (&a)[4], uint b0, uint b1);
void mma_tf32(float (&c)[4], const uint (&a)[4], uint b0, uint b1);
void mma_fp8(float (&c)[4], const uint (&a)[4], uint b0, uint b1);
constexpr bool kHasFp8Cores = true, kHasWarpgroups = false;
uint4 load_matrices(const uint8_t* row);
uint4 load_transposed_matrices(const uint8_t* row);

using emulator::commit_copies, emulator::shared_memory;

template <int kBytes>
void start_cached_copy(uint8_t* to, const uint8_t* from, bool is_wanted = true) {
    if (is_wanted) emulator::start_copy(to, from, kBytes);
}

constexpr auto start_copy_ahead = start_cached_copy<16>;
inline void start_copy(uint8_t* to, const uint8_t* from, bool is_wanted = true) {
    start_copy_ahead(to, from, is_wanted);
}
inline void start_copy_once(uint8_t* to, const uint8_t* from) { start_copy(to, from); }

template <int kGroupsLeft>
void await_copies() {
    emulator::await_copies(kGroupsLeft);
}

}  // namespace spillway
