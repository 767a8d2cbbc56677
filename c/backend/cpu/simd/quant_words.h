// The words that the decoders of quants work on, and two primitives that differ with the instruction set:
//   lookup_halves(both, first, entries)        each half of two vectors becomes kCodebooks[first + half]
//   load_two_quads(first, second, p, stride)   load_quads at p, and 16 bytes on
#pragma once

#include "backend/cpu/simd/vector.h"
#include "format/codebooks.h"

namespace spillway {
namespace {

using Word = Bits;
using Real = Floats;
#define DECODER INLINE

struct QuantRow {
    const Ints *codes, *scales;  // transposed
    float tensor_scale;
};

struct TwoWords {
    Word at[2];
};

struct FourWords {
    Word at[4];
};

#ifdef __AVX512F__
struct TwoVectors {
    __m512i first, second;
};

// Each permute looks in 64 entries, and the upper bits of an index choose among the results.
template <int Entries>
INLINE TwoVectors permute_halves(const uint16_t* table, __m512i a, __m512i b) {
    if constexpr (Entries == 64) {
        __m512i low = _mm512_loadu_si512(table), high = _mm512_loadu_si512(table + 32);
        asm("" : "+v"(low), "+v"(high));  // or g++ loads them for each vector
        return {_mm512_permutex2var_epi16(low, a, high), _mm512_permutex2var_epi16(low, b, high)};
    } else {
        const TwoVectors low = permute_halves<Entries / 2>(table, a, b);
        const TwoVectors high = permute_halves<Entries / 2>(table + Entries / 2, a, b);
        const __m512i bit = _mm512_set1_epi16(Entries / 2);
        return {_mm512_mask_blend_epi16(_mm512_test_epi16_mask(a, bit), low.first, high.first),
                _mm512_mask_blend_epi16(_mm512_test_epi16_mask(b, bit), low.second, high.second)};
    }
}

template <int Entries>
[[gnu::noinline]] TwoVectors permute_many_halves(const uint16_t* table, __m512i a, __m512i b) {
    return permute_halves<Entries>(table, a, b);
}

INLINE void lookup_halves(Ints both[2], int first, int entries) {
    const uint16_t* table = kCodebooks + first;
    const auto a = __m512i(both[0]), b = __m512i(both[1]);
    const TwoVectors found = entries == 256    ? permute_halves<256>(table, a, b)
                             : entries == 512  ? permute_halves<512>(table, a, b)
                             : entries == 1024 ? permute_many_halves<1024>(table, a, b)
                                               : permute_many_halves<2048>(table, a, b);
    both[0] = Ints(found.first);
    both[1] = Ints(found.second);
}

INLINE void load_two_quads(Ints& first, Ints& second, const uint8_t* p, int64_t stride) {
    const auto two_rows = [&](const uint8_t* q) {
        return _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(q)), load<__m256i>(q + stride), 1);
    };
    const __m512i low = two_rows(p), high = two_rows(p + 2 * stride);
    first = Ints(_mm512_shuffle_i32x4(low, high, 0x88));
    second = Ints(_mm512_shuffle_i32x4(low, high, 0xdd));
}
#elif defined(__AVX2__)
// On Zen 5, neither scalar loads nor byte shuffles were quicker than these gathers.
INLINE void lookup_halves(Ints both[2], int first, int /*entries*/) {
    const auto* words = reinterpret_cast<const int*>(kCodebooks + first);
    UNROLLED (v, 2) {
        const __m256i low = _mm256_i32gather_epi32(words, __m256i(both[v] & 0xffff), 2);
        const __m256i high = _mm256_i32gather_epi32(words, __m256i(both[v] >> 16), 2);
        both[v] = Ints(_mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xaa));
    }
}
#else
[[gnu::noinline]] void lookup_halves(Ints both[2], int first, int /*entries*/) {
    uint16_t halves[4 * kLanes];
    __builtin_memcpy(halves, both, sizeof halves);
    for (uint16_t& half : halves) half = kCodebooks[first + half];
    __builtin_memcpy(both, halves, sizeof halves);
}
#endif

#ifndef __AVX512F__
INLINE void load_two_quads(Ints& first, Ints& second, const uint8_t* p, int64_t stride) {
    first = load_quads(p, stride);
    second = load_quads(p + 16, stride);
}
#endif

}  // namespace
}  // namespace spillway
