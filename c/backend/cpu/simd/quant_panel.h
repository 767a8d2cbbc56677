// Decodes quants into a panel. Their bytes are transposed first, so that each lane has a row of its own: the
// decoders then run as they would for one row, and need no shuffle.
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

struct FourWords {
    Word at[4];
};

// With whatever follows it in its word.
INLINE Word bits_from(const Ints* words, int offset) { return Word(words[offset / 4]) >> offset % 4 * 8; }

INLINE Word byte_at(QuantRow row, int offset) { return bits_from(row.codes, offset) & 255; }
INLINE Word half_at(QuantRow row, int offset) { return bits_from(row.codes, offset) & 0xffff; }
INLINE Word scale_pair_at(QuantRow row, int group) { return bits_from(row.scales, 2 * group) & 0xffff; }

INLINE Word word_at(QuantRow row, int offset) {
    const Word low = bits_from(row.codes, offset);
    return offset % 4 == 0 ? low : low | Word(row.codes[offset / 4 + 1]) << (32 - offset % 4 * 8);
}

INLINE FourWords four_words_at(QuantRow row, int offset) {
    return {{word_at(row, offset), word_at(row, offset + 4), word_at(row, offset + 8),
             word_at(row, offset + 12)}};
}

INLINE QuantRow with_block_bytes(QuantRow row, int) { return row; }
INLINE Word to_word(uint number) { return Word{} + number; }
INLINE Real from_int(Word word) { return to_floats(Ints(word)); }
INLINE Real from_bits(Word word) { return Real(word); }

INLINE Real from_f16(Word word) {
    using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
    const auto halves = __builtin_convertvector(word, Narrow);
    return widen_f16(reinterpret_cast<const uint8_t*>(&halves));
}

INLINE Word look_up_bytes(Word indices, uint t0, uint t1, uint t2, uint t3) {
    const uint words[] = {t0, t1, t2, t3};
    Word table = {};
    UNROLLED (i, kLanes) table[i] = words[i % 4];
    return Word(lookup(Ints(table), Ints(indices)));
}

INLINE Word look_up_entries(QuantRow, int first, int count, Word indices) {
    return Word(lookup_halves(kCodebooks + first, count, Ints(indices)));
}

#include "format/quant_decoders.h"

// As decode_group, which would have every decoder inlined before all but one are dropped.
template <Format F>
INLINE QuantGroup decode_as(QuantRow row, int group) {
#define DECODE(name, number, text, id, cols, bytes, bias, ...) \
    if constexpr (F == Format::name) return decode_##name(row, place_of(group, cols, bytes, bias));
    QUANTS(DECODE)
#undef DECODE
}

constexpr int kPanelGroups = 8, kPanelCols = kPanelGroups * kGroupCols;

struct QuantPanel {  // of kLanes rows. It has only the scales and minimums that the format has
    QuantGroup groups[kPanelGroups];
};

struct PanelBytes {  // of one plane
    const uint8_t* first;
    int64_t stride, rows, bytes;  // a panel may lack rows and columns
    int64_t bytes_to_end;         // of the matrix, from the panel's start in its last row
    int64_t ahead;                // to the same place in the panel that is to be prefetched
};

// What is missing reads as zeros, and nothing beyond the matrix is read.
[[gnu::noinline]] void transpose_padded(Ints* words, int64_t padded_bytes, const PanelBytes& from) {
    alignas(64) uint8_t copy[kLanes * round_up_to(code_bytes(Format::q8_0, kPanelCols), 16)];
    __builtin_memset(copy, 0, size_t(kLanes * padded_bytes));
    for (int64_t r = 0; r < from.rows; r++)
        __builtin_memcpy(copy + r * padded_bytes, from.first + r * from.stride, size_t(from.bytes));
    for (int64_t i = 0; i < padded_bytes; i += 16) load_transposed(words + i / 4, copy + i, padded_bytes);
}

[[gnu::noinline]] void transpose_plane(Ints* words, int64_t whole_bytes, const PanelBytes& from) {
    const int64_t padded_bytes = round_up_to(whole_bytes, 16), stride = from.stride;
    const uint8_t *first = from.first, *ahead = first + from.ahead;
    for (int64_t i = 0; i < whole_bytes; i += 64)
        UNROLLED (r, kLanes) __builtin_prefetch(ahead + r * stride + i, 0, 2);
    if (from.rows < kLanes || from.bytes_to_end < padded_bytes)
        return transpose_padded(words, padded_bytes, from);
    for (int64_t i = 0; i < padded_bytes; i += 16) load_transposed(words + i / 4, first + i, stride);
}

struct PanelPlace {
    int64_t row, col;                   // its first
    int64_t codes_ahead, scales_ahead;  // as in PanelBytes
};

template <Format F>
void decode_panel(QuantPanel& panel, const Weight& w, const PanelPlace& place) {
    constexpr QuantTraits kTraits = quant_traits(int(F));
    const int64_t rows = least(kLanes, w.rows - place.row), cols = least(kPanelCols, w.cols - place.col);
    const auto transpose = [&](Ints* words, const uint8_t* plane, auto bytes_of, int64_t ahead) {
        const int64_t stride = bytes_of(w.cols), skipped = bytes_of(place.col);
        transpose_plane(words, bytes_of(kPanelCols),
                        {plane + place.row * stride + skipped, stride, rows, bytes_of(cols),
                         (w.rows - place.row - rows + 1) * stride - skipped, ahead});
    };
    Ints codes[pieces(code_bytes(F, kPanelCols), 16) * 4], scales[4];
    transpose(
        codes, w.codes, [](int64_t n) { return code_bytes(F, n); }, place.codes_ahead);
    if constexpr (F == Format::nvfp4)
        transpose(
            scales, w.scales, [](int64_t n) { return scale_bytes(F, n); }, place.scales_ahead);
    const QuantRow row = {codes, scales, w.tensor_scale};
    UNROLLED (g, kPanelGroups) {
        const QuantGroup group = decode_as<F>(row, g);
        UNROLLED (i, 8) panel.groups[g].codes[i] = group.codes[i];
        UNROLLED (i, kTraits.scales) {
            panel.groups[g].scales[i] = group.scales[i];
            if (kTraits.has_minimums) panel.groups[g].minimums[i] = group.minimums[i];
        }
    }
}

INLINE void decode_panel(QuantPanel& panel, const Weight& w, const PanelPlace& place) {
#define DECODER_OF(name, ...) decode_panel<Format::name>,
    static constexpr void (*kDecoders[])(QuantPanel&, const Weight&,
                                         const PanelPlace&) = {QUANTS(DECODER_OF)};
#undef DECODER_OF
    kDecoders[int(w.format) - kFirstQuant](panel, w, place);
}

}  // namespace
}  // namespace spillway
