// The primitives of simd/, for AVX2 with FMA and F16C, and for AVX-VNNI. isa_portable.h documents them.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace spillway {
namespace {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int64_t kL2Bytes = 512 << 10;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Quad = float __attribute__((vector_size(16)));

inline __m128i load_128(const uint8_t* p) { return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(p)); }

constexpr bool kFusesMultiplyAdd = true;
inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Ints widen_i8(const uint8_t* p) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
inline Ints widen_u16(const uint8_t* p) { return Ints(_mm256_cvtepu16_epi32(load_128(p))); }
inline Floats widen_f16(const uint8_t* p) { return _mm256_cvtph_ps(load_128(p)); }
inline void narrow_f16(uint8_t* p, Floats x) {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline Ints repeat_lane_bytes(const uint8_t* p) { return Ints(_mm256_broadcastq_epi64(_mm_loadu_si64(p))); }
inline Ints lookup(Ints table, Ints index) {
    return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

inline Ints load_quads(const uint8_t* p, int64_t stride) {
    return Ints(_mm256_set_m128i(load_128(p + stride), load_128(p)));
}
inline Ints zip_low(Ints a, Ints b) { return Ints(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))); }
inline Ints zip_high(Ints a, Ints b) { return Ints(_mm256_unpackhi_epi32(__m256i(a), __m256i(b))); }

inline Quad fold_quads(Floats x) { return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1); }

inline bool has_any_bit(Ints x) { return !_mm256_testz_si256(__m256i(x), __m256i(x)); }

#ifdef __AVXVNNI__
// Adds to each lane the dot product of its two int16s.
inline Ints short_dot(Ints sum, Ints a, Ints b) {
    return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

constexpr int64_t kMaxByteDot = INT32_MAX, kMaxByteDotCode = 255;

inline Ints byte_dot(Ints sum, Ints u, Ints s) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(u), __m256i(s)));
}
inline Ints byte_dot_total(Ints sum) { return sum; }

inline Ints signed_dot(Ints sum, Ints s, Ints t) { return byte_dot(sum, s ^ int32_t(0x80808080), t); }
#else
inline Ints short_dot(Ints sum, Ints a, Ints b) {
    sum += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    asm("" : "+x"(sum));  // as in byte_dot
    return sum;
}

// Each lane is kept as two 16-bit halves. They may wrap on the way, as long as they end in range.
constexpr int64_t kMaxByteDot = 2 * INT16_MAX, kMaxByteDotCode = 127;

inline Ints byte_dot(Ints sum, Ints u, Ints s) {
    sum = Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(u), __m256i(s))));
    asm("" : "+x"(sum));  // or g++ computes a whole tile's products before it adds any, and spills them
    return sum;
}
inline Ints byte_dot_total(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

inline Ints signed_dot(Ints sum, Ints s, Ints t) {
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(s)), _mm256_sign_epi8(__m256i(t), __m256i(s)));
    return sum + byte_dot_total(Ints(pairs));
}
#endif

}  // namespace
}  // namespace spillway
