// The primitives for AMX. Each of its eight tile registers holds 16 rows of 64 bytes. The compiler's own
// intrinsics do not tell it that they read memory, so it may drop the stores that feed them.
#pragma once

#include <cstdint>

namespace spillway {
namespace {

inline void tiles_begin() {
    struct alignas(64) Config {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    };
    static constexpr Config kConfig = {
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
}

inline void tiles_end() { asm volatile("tilerelease"); }

template <int Tile>
inline void tile_zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
inline void tile_load(const void* rows, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(rows), "r"(stride) : "memory");
}

template <int Tile>
inline void tile_store(void* rows, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(rows), "r"(stride) : "memory");
}

// Sums[m, n] += the sum over k of A[m, k] . B[k, n], where those are pairs of BF16 values.
template <int Sums, int A, int B>
inline void tile_dot() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

}  // namespace
}  // namespace spillway
