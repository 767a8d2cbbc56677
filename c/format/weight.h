// A matrix as a checkpoint stores it.
#pragma once

#include <cstdint>

#include "format/decode.h"
#include "format/quant_list.h"

namespace spillway {

#define FORMAT_OF(name, number, ...) name = (number),
enum class Format { f32, f16, bf16, mxfp4, fp8, q8, q4, mxfp8, QUANTS(FORMAT_OF) };
#undef FORMAT_OF
constexpr int kFormats = int(Format::nvfp4) + 1;

// MXFP4: column 2j is the low nibble of byte j, and each run of 32 columns has one e8m0 scale.
// FP8: e4m3 codes, and one float32 scale for each block of 128 by 128; those at the edges may be partial.
// MXFP8: e4m3 codes, and each run of 32 columns has one e8m0 scale.
// q8 and q4 are this program's own: each run of 32 columns has one BF16 scale, which multiplies an int8, or
// the q4_level of a nibble in MXFP4's order. That is the whole value; nothing scales a row on top of it.
// ggml's quants have their scales within their blocks, and so only `codes`.
// NVFP4: nibbles as in MXFP4, and each run of 16 columns has one e4m3 scale, which `tensor_scale` multiplies.
struct Weight {  // borrows; may be unaligned
    Format format = Format::f32;
    const uint8_t* codes = nullptr;   // [rows, code_bytes(cols)]
    const uint8_t* scales = nullptr;  // [scale_rows, scale_bytes(cols)]
    int64_t rows = 0, cols = 0;
    int64_t phase = 0;            // FP8: how many rows of its block lie above row 0
    float tensor_scale = 1;       // NVFP4
    bool has_row_scales = false;  // FP8: a block is one row of 128 columns
};

SHARED_CONSTEXPR bool is_quant(Format format) { return int(format) >= kFirstQuant; }

// A row's length is a multiple of this.
SHARED_CONSTEXPR int64_t block_cols(Format format) { return quant_traits(int(format)).block_cols; }

// All that sizes, reads and uploads need to know of a format that is not a quant.
struct FormatTraits {
    uint8_t code_bits;
    uint8_t scale_bytes;  // of one scale; 0 if it has none
    // Whether a scale covers kBlockSide rows and columns, instead of a group within one row.
    uint8_t has_blocks;
};

constexpr FormatTraits kFormatTraits[kFirstQuant] = {
    {32, 0, false},  // f32
    {16, 0, false},  // f16
    {16, 0, false},  // bf16
    {4, 1, false},   // mxfp4
    {8, 4, true},    // fp8
    {8, 2, false},   // q8
    {4, 2, false},   // q4
    {8, 1, false},   // mxfp8
};

// One field of kFormatTraits for all formats, packed into a constant. In a kernel, a table load or a switch
// would cost a cache miss.
template <uint8_t FormatTraits::*kField>
constexpr uint64_t kTraitColumn = [] {
    static_assert(kFirstQuant <= sizeof(uint64_t));
    uint64_t column = 0;
    for (int i = 0; i < kFirstQuant; i++) column |= uint64_t(kFormatTraits[i].*kField) << 8 * i;
    return column;
}();

constexpr uint64_t kCodeBitsColumn = kTraitColumn<&FormatTraits::code_bits>,
                   kScaleBytesColumn = kTraitColumn<&FormatTraits::scale_bytes>,
                   kHasBlocksColumn = kTraitColumn<&FormatTraits::has_blocks>;

SHARED_CONSTEXPR FormatTraits traits_of(Format format) {
    if (is_quant(format)) return {};
    const int shift = 8 * int(format);
    return {uint8_t(kCodeBitsColumn >> shift), uint8_t(kScaleBytesColumn >> shift),
            uint8_t(kHasBlocksColumn >> shift)};
}

SHARED_CONSTEXPR bool has_nibbles(Format format) { return traits_of(format).code_bits == 4; }

// Whether each run of kGroupCols columns has a scale of its own.
SHARED_CONSTEXPR bool has_groups(Format format) {
    return traits_of(format).scale_bytes > 0 && !traits_of(format).has_blocks;
}

// Whether a group's codes stand for small whole numbers, which integer dot products can multiply.
SHARED_CONSTEXPR bool has_integer_groups(Format format) {
    return has_groups(format) && format != Format::mxfp8;
}

// Bytes that the first `cols` columns of a row take.
SHARED_CONSTEXPR int64_t code_bytes(Format format, int64_t cols) {
    if (is_quant(format)) {
        const QuantTraits traits = quant_traits(int(format));
        return (cols + traits.block_cols - 1) / traits.block_cols * traits.block_bytes;
    }
    return (cols * traits_of(format).code_bits + 7) >> 3;
}

SHARED_CONSTEXPR int64_t scale_bytes(Format format, int64_t cols) {
    if (format == Format::nvfp4) return cols / (kGroupCols / 2);
    const FormatTraits traits = traits_of(format);
    const int64_t scales =
        traits.has_blocks ? (cols + kBlockSide - 1) / kBlockSide : (cols + kGroupCols - 1) / kGroupCols;
    return scales * traits.scale_bytes;
}

// `format` is w's, which a kernel knows as a constant.
SHARED_CONSTEXPR bool rows_share_scales(Format format, const Weight& w) {
    return traits_of(format).has_blocks && !w.has_row_scales;
}

SHARED_CONSTEXPR int64_t scale_row(Format format, const Weight& w, int64_t row) {
    return rows_share_scales(format, w) ? int64_t(uint64_t(w.phase + row) / kBlockSide) : row;
}

SHARED_CONSTEXPR int64_t code_bytes(const Weight& w) { return w.rows * code_bytes(w.format, w.cols); }

SHARED_CONSTEXPR int64_t scale_bytes(const Weight& w) {
    return (scale_row(w.format, w, w.rows - 1) + 1) * scale_bytes(w.format, w.cols);
}

SHARED_CONSTEXPR int64_t weight_bytes(const Weight& w) { return code_bytes(w) + scale_bytes(w); }

SHARED_CONSTEXPR Weight weight_rows(const Weight& w, int64_t first, int64_t count) {
    return {w.format,
            w.codes + first * code_bytes(w.format, w.cols),
            w.scales + scale_row(w.format, w, first) * scale_bytes(w.format, w.cols),
            count,
            w.cols,
            (w.phase + first) % kBlockSide,
            w.tensor_scale,
            w.has_row_scales};
}

SHARED_FUNCTION float float_at(const uint8_t* p) {
    float value;
    __builtin_memcpy(&value, p, sizeof value);
    return value;
}

SHARED_FUNCTION float bf16_at(const uint8_t* p) { return bf16(p[0] | uint(p[1]) << 8); }

// The kGroupCols values of a quant's row that begin at column kGroupCols * group.
void dequantize_group(const Weight& w, int64_t row, int64_t group, float* values);

// One value, the slow and plain way.
inline float weight_at(const Weight& w, int64_t row, int64_t col) {
    if (is_quant(w.format)) {
        float values[kGroupCols];
        dequantize_group(w, row, col / kGroupCols, values);
        return values[col % kGroupCols];
    }
    const Weight r = weight_rows(w, row, 1);
    if (w.format == Format::mxfp4)
        return e2m1(r.codes[col / 2] >> (col % 2 * 4)) * e8m0(r.scales[col / kGroupCols]);
    if (w.format == Format::q4)
        return float(q4_level(r.codes[col / 2] >> (col % 2 * 4))) * bf16_at(r.scales + col / kGroupCols * 2);
    const uint8_t* p = r.codes + code_bytes(w.format, col);
    if (w.format == Format::q8) return float(int8_t(*p)) * bf16_at(r.scales + col / kGroupCols * 2);
    if (w.format == Format::fp8) return e4m3(*p) * float_at(r.scales + col / kBlockSide * 4);
    if (w.format == Format::mxfp8) return e4m3(*p) * e8m0(r.scales[col / kGroupCols]);
    if (w.format == Format::f32) return float_at(p);
    return w.format == Format::f16 ? f16(p[0] | uint(p[1]) << 8) : bf16_at(p);
}

}  // namespace spillway
