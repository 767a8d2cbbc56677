// Decodes quants into a panel. Their bytes are transposed first, so that each lane has a row of its own: the
// decoders then run as they would for one row, and need no shuffle.
#pragma once

#include "backend/cpu/simd/matmul.h"
#include "backend/cpu/simd/quant_words.h"

namespace spillway {
namespace {

// The byte at `offset` is the lowest of the result. The higher ones are the rest of its word.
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

INLINE TwoWords look_up_entries(QuantRow, int first, int count, Word a, Word b) {
    Ints both[2] = {Ints(a), Ints(b)};
    lookup_halves(both, first, count);
    return {{Word(both[0]), Word(both[1])}};
}

// A vector can test its bytes, which is quicker than the multiplication that spreads the bits of one word.
#define HAS_OWN_SPREAD_BITS
INLINE Word spread_bits(Word codes, Word bits, int i, int to) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Word))));
    const auto copies = Word(lookup(Ints(bits), (lane_numbers() % 4 * 4 + i / 2) * 0x01010101));
    const Bytes with_bit = Bytes(codes) + Bytes(to_word(0x01010101U << to));
    return Word(Bytes(copies & 0x08040201U << i % 2 * 4) != 0 ? with_bit : Bytes(codes));
}

#include "format/quant_decoders.h"

// decode_group for one format. The general one would inline every decoder before dropping all but one.
template <Format F>
INLINE QuantGroup decode_as(QuantRow row, int group) {
#define DECODE(name, number, text, id, cols, bytes, bias, ...) \
    if constexpr (F == Format::name) return decode_##name(row, place_of(group, cols, bytes, bias, false));
    QUANTS(DECODE)
#undef DECODE
}

constexpr int kPanelGroups = 8, kPanelCols = kPanelGroups * kGroupCols;

struct QuantPanel {  // of kLanes rows. It has only the scales and minimums that the format has
    QuantGroup groups[kPanelGroups];
};

// Where a panel's bytes lie, in one plane.
struct PanelBytes {
    const uint8_t* first;
    int64_t stride;
};

// Room for a panel that lacks rows or columns, or ends too near the matrix's end for whole vectors.
struct PaddedBytes {
    static constexpr int64_t kStride = code_bytes(Format::q8_0, kPanelCols);
    alignas(64) uint8_t rows[kLanes][kStride];
};

[[gnu::noinline]] PanelBytes padded(PaddedBytes& copy, PanelBytes from, int64_t rows, int64_t bytes) {
    copy = {};
    for (int64_t r = 0; r < rows; r++)
        __builtin_memcpy(copy.rows[r], from.first + r * from.stride, size_t(bytes));
    return {copy.rows[0], copy.kStride};
}

// Loads and transposes a panel's bytes from the plane that has BytesOf(cols) bytes in a row. Bytes outside
// the matrix read as zeros.
template <auto BytesOf, int Words>
INLINE void transpose_plane(Ints (&words)[Words], const uint8_t* plane, const Weight& w, int64_t row,
                            int64_t col) {
    const int64_t stride = BytesOf(w.cols), skipped = BytesOf(col);
    PanelBytes from = {plane + row * stride + skipped, stride};
    PaddedBytes copy;
    if ((w.rows - row - kLanes + 1) * stride - skipped < 4 * Words) [[unlikely]]
        from = padded(copy, from, least(kLanes, w.rows - row), least(BytesOf(kPanelCols), stride - skipped));
    UNROLLED (i, Words / 8) {
        Ints first[4], second[4];
        UNROLLED (r, 4)
            load_two_quads(first[r], second[r], from.first + 32 * i + r * from.stride, 4 * from.stride);
        transpose_quads(first);
        transpose_quads(second);
        UNROLLED (j, 8) words[8 * i + j] = j < 4 ? first[j % 4] : second[j % 4];
    }
    if (Words % 8 > 0) load_transposed(words + Words - 4, from.first + 4 * (Words - 4), from.stride);
}

template <Format F>
constexpr int64_t codes_of(int64_t cols) {
    constexpr QuantTraits kTraits = quant_traits(int(F));
    return int64_t(uint64_t(cols) / kTraits.block_cols) * kTraits.block_bytes;
}

constexpr int64_t nvfp4_scales_of(int64_t cols) { return scale_bytes(Format::nvfp4, cols); }

// ---- Prefetching. Each function does the share of group g of the panel at `col`, in the plane that has
// BytesOf(cols) bytes in a row.

// The rows that follow a panel's are one run of memory. It is fetched in order, as kStreams streams.
template <auto BytesOf>
INLINE void prefetch_next_rows(const uint8_t* plane, int64_t cols, int64_t row, int64_t col, int g) {
    constexpr int kStreamRows = kLanes / kStreams,
                  kLines = pieces(BytesOf(kPanelCols) * kStreamRows, 64) * kStreams;
    const uint8_t* ahead = plane + (row + kLanes) * BytesOf(cols) + BytesOf(col) * kStreamRows;
    for (int line = g * kLines / kPanelGroups; line < (g + 1) * kLines / kPanelGroups; line++)
        __builtin_prefetch(ahead + line % kStreams * kStreamRows * BytesOf(cols) + line / kStreams * 64);
}

// Each row goes into the L2 cache some panels ahead, and into L1 one panel ahead. Past its end comes the row
// that its lane takes next.
template <auto BytesOf>
INLINE void prefetch_next_panels(const uint8_t* plane, int64_t cols, int64_t row, int64_t col, int g) {
    constexpr int kPanelBytes = BytesOf(kPanelCols), kFarBytes = pieces(512, kPanelBytes) * kPanelBytes,
                  kRowLines = pieces(kPanelBytes, 64), kLines = kLanes * kRowLines;
    const int64_t stride = BytesOf(cols);
    const auto ahead = [&](int64_t bytes) {
        const int64_t at = BytesOf(col) + bytes;
        return plane + (at < stride ? row : row + kLanes - 1) * stride + at;
    };
    const uint8_t *near = ahead(kPanelBytes), *far = ahead(kFarBytes);
    for (int line = g * kLines / kPanelGroups; line < (g + 1) * kLines / kPanelGroups; line++) {
        const int64_t offset = line / kRowLines * stride + line % kRowLines * 64;
        __builtin_prefetch(near + offset);
        __builtin_prefetch(far + offset, 0, 2);
    }
}

// Zen 5 decodes a seventh faster with the first, and a Xeon a tenth faster with the second.
template <auto BytesOf>
INLINE void prefetch_plane(const uint8_t* plane, int64_t cols, int64_t row, int64_t col, int g) {
    if (is_amd()) return prefetch_next_rows<BytesOf>(plane, cols, row, col, g);
    prefetch_next_panels<BytesOf>(plane, cols, row, col, g);
}

// ---- Panels

// use(g, group) for the groups of the panel that begins at that row and column. Those past the end of the
// rows hold garbage.
template <Format F, class Use>
INLINE void for_groups(const Weight& w, int64_t row, int64_t col, bool prefetches, const Use& use) {
    Ints codes[pieces(codes_of<F>(kPanelCols), 16) * 4], scales[4];
    transpose_plane<codes_of<F>>(codes, w.codes, w, row, col);
    if constexpr (F == Format::nvfp4) transpose_plane<nvfp4_scales_of>(scales, w.scales, w, row, col);
    const QuantRow rows = {codes, scales, w.tensor_scale};
    UNROLLED (g, kPanelGroups) {
        if (prefetches) prefetch_plane<codes_of<F>>(w.codes, w.cols, row, col, g);
        if (prefetches && F == Format::nvfp4) prefetch_plane<nvfp4_scales_of>(w.scales, w.cols, row, col, g);
        use(g, decode_as<F>(rows, g));
    }
}

template <Format F>
void decode_panel(QuantPanel& panel, const Weight& given, int64_t row, int64_t col, bool prefetches) {
    const Weight w = given;  // a copy, so that the compiler knows that the stores do not change it
    constexpr QuantTraits kTraits = quant_traits(int(F));
    for_groups<F>(
        w, row, col, prefetches, [&](int g, const QuantGroup& group) __attribute__((always_inline)) {
            UNROLLED (i, 8) panel.groups[g].codes[i] = group.codes[i];
            UNROLLED (i, kTraits.scales) {
                panel.groups[g].scales[i] = group.scales[i];
                if (kTraits.has_minimums) panel.groups[g].minimums[i] = group.minimums[i];
            }
        });
}

INLINE void decode_panel(QuantPanel& panel, const Weight& w, int64_t row, int64_t col, bool prefetches) {
#define DECODER_OF(name, ...) decode_panel<Format::name>,
    static constexpr void (*kDecoders[])(QuantPanel&, const Weight&, int64_t, int64_t,
                                         bool) = {QUANTS(DECODER_OF)};
#undef DECODER_OF
    kDecoders[int(w.format) - kFirstQuant](panel, w, row, col, prefetches);
}

}  // namespace
}  // namespace spillway
