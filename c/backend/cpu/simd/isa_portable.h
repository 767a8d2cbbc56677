// The primitives that the rest of simd/ is written in, besides the compiler's vector operators. This version
// runs anywhere and is their definition.
//
// Everything in simd/ has internal linkage. Avoid calling inline functions with external linkage, such as the
// standard library's: if such a call is not inlined, the linker may keep its AVX-512 copy for the whole
// program.
#pragma once

#include <cstdint>

#include "format/encode.h"

namespace spillway {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr int64_t kL2Bytes = 256 << 10;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Quad = Floats;

constexpr bool kFusesMultiplyAdd = false;  // whether `fused` rounds only once
inline Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

inline Ints widen_i8(const uint8_t* p) {
    return Ints{int8_t(p[0]), int8_t(p[1]), int8_t(p[2]), int8_t(p[3])};
}

inline Ints widen_u16(const uint8_t* p) {
    uint16_t __attribute__((vector_size(8))) narrow;
    __builtin_memcpy(&narrow, p, sizeof narrow);
    return __builtin_convertvector(narrow, Ints);
}

inline Floats widen_f16(const uint8_t* p) {
    const Ints bits = widen_u16(p);
    return Floats{f16(bits[0]), f16(bits[1]), f16(bits[2]), f16(bits[3])};
}

inline void narrow_f16(uint8_t* p, Floats x) {
    const uint16_t bits[] = {to_f16(x[0]), to_f16(x[1]), to_f16(x[2]), to_f16(x[3])};
    __builtin_memcpy(p, bits, sizeof bits);
}

// kLanes bytes, at the start of every 16.
inline Ints repeat_lane_bytes(const uint8_t* p) {
    int32_t bytes;
    __builtin_memcpy(&bytes, p, sizeof bytes);
    return Ints{bytes};
}

// Byte by byte, within each 16: table[index], for indices below 16.
inline Ints lookup(Ints table, Ints index) {
    using Bytes = uint8_t __attribute__((vector_size(16)));
    const auto from = Bytes(table), at = Bytes(index);
    Bytes found = {};
    for (int i = 0; i < 16; i++) found[i] = from[at[i]];
    return Ints(found);
}

// Each four lanes from 16 bytes of their own, which lie `stride` bytes apart.
inline Ints load_quads(const uint8_t* p, int64_t /*stride*/) {
    Ints quad;
    __builtin_memcpy(&quad, p, sizeof quad);
    return quad;
}

// Within each four lanes.
inline Ints zip_low(Ints a, Ints b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); }
inline Ints zip_high(Ints a, Ints b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); }

// The sum of every four lanes.
inline Quad fold_quads(Floats x) { return x; }

// Adds to each lane the dot product of u's four bytes, up to kMaxByteDotCode, and s's four signed ones. The
// running sum has a form of its own, which byte_dot_total turns into one integer a lane: here two wrapping
// 16-bit halves. It is right while each half of the products adds up to at most half of kMaxByteDot.
constexpr int64_t kMaxByteDot = 2 * INT16_MAX, kMaxByteDotCode = 127;

using Halves = uint16_t __attribute__((vector_size(16)));
using SignedHalves = int16_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Ints byte_dot(Ints sum, Ints u, Ints s) {
    const auto even = Halves(SignedHalves(Halves(s) << 8) >> 8), odd = Halves(SignedHalves(s) >> 8);
    return Ints(Halves(sum) + (Halves(u) & 255) * even + (Halves(u) >> 8) * odd);
}

inline Ints byte_dot_total(Ints sum) { return (Ints(Words(sum) << 16) >> 16) + (sum >> 16); }

// Adds to each lane the dot product of its signed bytes, none of t's being -128. It may also add a term that
// depends on t alone.
inline Ints signed_dot(Ints sum, Ints s, Ints t) {
    const auto even = [](Ints x) { return SignedHalves(Halves(x) << 8) >> 8; };
    return sum + byte_dot_total(Ints(even(s) * even(t) + (SignedHalves(s) >> 8) * (SignedHalves(t) >> 8)));
}

}  // namespace
}  // namespace spillway
