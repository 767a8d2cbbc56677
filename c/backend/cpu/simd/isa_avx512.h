// The primitives of simd/, for AVX-512 with VNNI. isa_portable.h documents them.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace spillway {
namespace {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int64_t kL2Bytes = 1 << 20;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Quad = float __attribute__((vector_size(16)));

constexpr bool kFusesMultiplyAdd = true;
inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Ints widen_i8(const uint8_t* p) { return Ints(_mm512_cvtepi8_epi32(_mm_loadu_epi8(p))); }
inline Ints widen_u16(const uint8_t* p) { return Ints(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(p))); }
inline Floats widen_f16(const uint8_t* p) { return _mm512_cvtph_ps(_mm256_loadu_epi16(p)); }
inline void narrow_f16(uint8_t* p, Floats x) {
    _mm256_storeu_epi16(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline Ints repeat_lane_bytes(const uint8_t* p) { return Ints(_mm512_broadcast_i32x4(_mm_loadu_epi8(p))); }
inline Ints lookup(Ints table, Ints index) {
    return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

inline Ints load_quads(const uint8_t* p, int64_t stride) {
    __m512i quads = _mm512_castsi128_si512(_mm_loadu_epi8(p));
    quads = _mm512_inserti32x4(quads, _mm_loadu_epi8(p + stride), 1);
    quads = _mm512_inserti32x4(quads, _mm_loadu_epi8(p + 2 * stride), 2);
    return Ints(_mm512_inserti32x4(quads, _mm_loadu_epi8(p + 3 * stride), 3));
}
inline Ints zip_low(Ints a, Ints b) { return Ints(_mm512_unpacklo_epi32(__m512i(a), __m512i(b))); }
inline Ints zip_high(Ints a, Ints b) { return Ints(_mm512_unpackhi_epi32(__m512i(a), __m512i(b))); }

inline Quad fold_quads(Floats x) {
    const __m256 half = _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

inline bool has_any_bit(Ints x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)) != 0; }

inline Ints short_dot(Ints sum, Ints a, Ints b) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

constexpr int64_t kMaxByteDot = INT32_MAX, kMaxByteDotCode = 255;

inline Ints byte_dot(Ints sum, Ints u, Ints s) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(u), __m512i(s)));
}
inline Ints byte_dot_total(Ints sum) { return sum; }

inline Ints signed_dot(Ints sum, Ints s, Ints t) { return byte_dot(sum, s ^ int32_t(0x80808080), t); }

}  // namespace
}  // namespace spillway
