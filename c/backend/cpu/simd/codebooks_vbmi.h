// The codebook steps of quant_decoders.h, for AVX-512 with VBMI and GFNI. They look up and move bytes where
// those work on words, which takes half as many instructions. Include this before quants.h.
//
// An entry has the same nibbles as there, but the upper half of each byte holds garbage.
#pragma once

#include "backend/cpu/simd/quant_words.h"

#define HAS_OWN_CODEBOOK_STEPS

namespace spillway {
namespace {

// ---- Moving bits

// Each byte of `offsets` says from which bit of `from` on that byte of the result is taken.
INLINE __m512i shift_counts(uint offsets) {
    const Word second_of_two = Word(lane_numbers()) % 2;  // the instruction works on pairs of words
    return __m512i((offsets + second_of_two * 0x20202020) & 0x3f3f3f3f);
}

// Byte j has the bits of `from` that begin at `first` + j * `stride`, moved up by `to`. Those below are
// garbage.
INLINE Word spread_fields(Word from, int first, int stride, int to) {
    const uint offsets = uint(64 + first - to) * 0x01010101 + uint(stride) * 0x03020100;
    return Word(_mm512_multishift_epi64_epi8(shift_counts(offsets), __m512i(from)));
}

// Bit i of each byte becomes the parity of those of its bits that byte 7 - i of `matrix` names.
INLINE Word mix_bits(Word bytes, uint64_t matrix) {
    return Word(_mm512_gf2p8affine_epi64_epi8(__m512i(bytes), _mm512_set1_epi64(int64_t(matrix)), 0));
}

// The bits of `low` below bit `bits` of each byte, and the others of `high`.
INLINE Word joined(Word low, Word high, int bits) {
    const auto mask = _mm512_set1_epi8(char((1 << bits) - 1));
    return Word(_mm512_ternarylogic_epi32(__m512i(low), __m512i(high), mask, 0xe4));
}

// ---- Entries

struct CodebookPlanes {
    alignas(64) uint8_t of[2][kCodebookEntries];  // the entries' low bytes, and their high ones
};

constexpr CodebookPlanes kPlanes = [] {
    CodebookPlanes planes = {};
    for (int i = 0; i < kCodebookEntries; i++)
        for (int plane = 0; plane < 2; plane++) planes.of[plane][i] = uint8_t(kCodebooks[i] >> 8 * plane);
    return planes;
}();

// The index of a byte is its own in `low`, below its bits in `high`. A permute looks in 128 bytes, and
// replaces just the indices that its mask names. The upper bits of the index choose among the results.
template <int Entries>
INLINE __m512i look_up_plane(const uint8_t* table, __m512i low, __m512i high) {
    if constexpr (Entries == 256) {
        const __mmask64 is_upper = _mm512_movepi8_mask(low);
        const auto part = [&](int i) { return _mm512_load_si512(table + 64 * i); };
        low = _mm512_mask2_permutex2var_epi8(part(2), low, is_upper, part(3));
        return _mm512_mask2_permutex2var_epi8(part(0), low, _knot_mask64(is_upper), part(1));
    } else {
        return _mm512_mask_blend_epi8(_mm512_test_epi8_mask(high, _mm512_set1_epi8(Entries / 512)),
                                      look_up_plane<Entries / 2>(table, low, high),
                                      look_up_plane<Entries / 2>(table + Entries / 2, low, high));
    }
}

template <int Entries>
INLINE TwoVectors look_up_planes(int first, __m512i low, __m512i high) {
    const uint8_t* tables = kPlanes.of[0] + first;
    asm("" : "+r"(tables));  // or g++ copies the tables to the stack
    return {look_up_plane<Entries>(tables, low, high),
            look_up_plane<Entries>(tables + kCodebookEntries, low, high)};
}

INLINE FourWords byte_entries_of(int first, int count, Word low, Word high) {
    const auto a = __m512i(low), b = __m512i(high);
    const TwoVectors planes = count == 256    ? look_up_planes<256>(first, a, b)
                              : count == 512  ? look_up_planes<512>(first, a, b)
                              : count == 1024 ? look_up_planes<1024>(first, a, b)
                                              : look_up_planes<2048>(first, a, b);
    constexpr __mmask64 kOddBytes = 0xaaaaaaaaaaaaaaaa;
    FourWords entries;
    UNROLLED (i, 4) {
        const __m512i counts = shift_counts(uint(i) * 0x08080808 + 0x04040000);
        entries.at[i] = Word(_mm512_mask_multishift_epi64_epi8(
            _mm512_multishift_epi64_epi8(counts, planes.first), kOddBytes, counts, planes.second));
    }
    return entries;
}

INLINE FourWords entries_of(QuantRow, int first, int count, Word even, Word odd) {
    return byte_entries_of(first, count, (even & 0x00ff00ff) | (odd << 8 & 0xff00ff00),
                           (even >> 8 & 0x00ff00ff) | (odd & 0xff00ff00));
}

struct SpreadEntries {
    uint of[kCodebookEntries];
};

constexpr SpreadEntries kSpreadEntries = [] {
    SpreadEntries entries = {};
    for (int i = 0; i < kCodebookEntries; i++)
        entries.of[i] = (kCodebooks[i] & 0x0f0fU) | (kCodebooks[i] << 12 & 0x0f0f0000U);
    return entries;
}();

INLINE FourWords gathered_entries_of(int first, int count, Word low, Word high, int stride) {
    FourWords entries;
    UNROLLED (i, 4) {
        const Word index = (low >> 8 * i & 255) | (high << 8 >> i * stride & uint(count - 256));
        entries.at[i] = Word(_mm512_i32gather_epi32(__m512i(index), kSpreadEntries.of + first, 4));
    }
    return entries;
}

// On a Xeon, gathers halve the time of the largest codebook. On Zen 5 they are slower than the permutes.
INLINE FourWords split_entries_of(QuantRow, int first, int count, Word low, Word high, int stride) {
    if (count >= 1024 && !is_amd()) return gathered_entries_of(first, count, low, high, stride);
    return byte_entries_of(first, count, low, spread_fields(high, 0, stride, 0));
}

// ---- Codes

// Looks up the low six bits of each byte, in a table that has code_of(index).
template <class CodeOf>
INLINE Word look_up_six_bits(Word indices, const CodeOf& code_of) {
    Word table = {};
    UNROLLED (i, kLanes)
        UNROLLED (j, 4) table[i] |= (code_of(4 * i + j) & 255) << 8 * j;
    return Word(_mm512_permutexvar_epi8(__m512i(indices), __m512i(table)));
}

// An index has a nibble's two levels below their two signs, so the two words of an entry share it.
INLINE Word iq2_codes(Word entry, Word signs, int i, uint positive, uint negative) {
    const Word paired_signs = mix_bits(signs, 0x0110022004400880);  // in the order 0 4 1 5 2 6 3 7
    return look_up_six_bits(joined(entry, spread_fields(paired_signs, i / 2 * 8, 2, 4), 4), [&](int index) {
        return (index >> (4 + i % 2) & 1 ? negative : positive) >> 8 * (index >> i % 2 * 2 & 3);
    });
}

INLINE Word iq3_codes(Word entry, Word signs, int i, uint t0, uint t1, uint t2, uint t3) {
    const uint words[] = {t0, t1, t2, t3};
    return look_up_six_bits(joined(entry, spread_fields(signs, 4 * i, 1, 3), 3),
                            [&](int index) { return words[index / 4 % 4] >> index % 4 * 8; });
}

INLINE Word iq1_codes(Word entry, Word lowered, int bit, int i) {
    return look_up_six_bits(joined(entry, spread_fields(lowered, bit, 0, 4), 4), [&](int index) {
        return uint(8 * (index >> i % 2 * 2 & 3) + (index & 16 ? 0 : 2));
    });
}

INLINE Word with_parity(Word signs) { return mix_bits(signs, 0x010204081020407f); }
INLINE Word packed_signs(Word bits) { return with_parity(spread_fields(bits, 0, 7, 0)); }

}  // namespace
}  // namespace spillway
