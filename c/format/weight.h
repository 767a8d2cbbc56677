// A matrix as a checkpoint stores it.
#pragma once

#include <cstdint>

#include "format/decode.h"

namespace spillway {

enum class Format { f32, f16, bf16, mxfp4, fp8 };
constexpr int kFormats = 5;

// MXFP4: column 2j is the low nibble of byte j, and each run of 32 columns has one e8m0 scale.
// FP8: e4m3 codes, and one float32 scale for each block of 128 by 128; those at the edges may be partial.
// That is the whole value; nothing scales a row on top of it.
constexpr int kGroupCols = 32;
constexpr int kBlockSide = 128;

struct Weight {  // borrows; may be unaligned
    Format format = Format::f32;
    const uint8_t* codes = nullptr;   // [rows, code_bytes(cols)]
    const uint8_t* scales = nullptr;  // [scale_rows, scale_bytes(cols)]
    int64_t rows = 0, cols = 0;
    int64_t phase = 0;  // FP8: how many rows of its block lie above row 0
};

// Bytes that the first `cols` columns of a row take.
SHARED_CONSTEXPR int64_t code_bytes(Format format, int64_t cols) {
    if (format == Format::mxfp4) return (cols + 1) >> 1;
    return cols * (format == Format::fp8 ? 1 : format == Format::f32 ? 4 : 2);
}

SHARED_CONSTEXPR int64_t scale_bytes(Format format, int64_t cols) {
    if (format == Format::mxfp4) return (cols + kGroupCols - 1) / kGroupCols;
    return format == Format::fp8 ? (cols + kBlockSide - 1) / kBlockSide * 4 : 0;
}

SHARED_CONSTEXPR int64_t scale_row(Format format, int64_t phase, int64_t row) {
    return format == Format::fp8 ? int64_t(uint64_t(phase + row) / kBlockSide) : row;
}

SHARED_CONSTEXPR int64_t code_bytes(const Weight& w) { return w.rows * code_bytes(w.format, w.cols); }

SHARED_CONSTEXPR int64_t scale_bytes(const Weight& w) {
    return (scale_row(w.format, w.phase, w.rows - 1) + 1) * scale_bytes(w.format, w.cols);
}

SHARED_CONSTEXPR int64_t weight_bytes(const Weight& w) { return code_bytes(w) + scale_bytes(w); }

SHARED_CONSTEXPR Weight weight_rows(const Weight& w, int64_t first, int64_t count) {
    return {w.format,
            w.codes + first * code_bytes(w.format, w.cols),
            w.scales + scale_row(w.format, w.phase, first) * scale_bytes(w.format, w.cols),
            count,
            w.cols,
            (w.phase + first) % kBlockSide};
}

SHARED_FUNCTION float float_at(const uint8_t* p) {
    float value;
    __builtin_memcpy(&value, p, sizeof value);
    return value;
}

// One value, the slow and plain way.
SHARED_FUNCTION float weight_at(const Weight& w, int64_t row, int64_t col) {
    const Weight r = weight_rows(w, row, 1);
    if (w.format == Format::mxfp4)
        return e2m1(r.codes[col / 2] >> (col % 2 * 4)) * e8m0(r.scales[col / kGroupCols]);
    const uint8_t* p = r.codes + code_bytes(w.format, col);
    if (w.format == Format::fp8) return e4m3(*p) * float_at(r.scales + col / kBlockSide * 4);
    if (w.format == Format::f32) return float_at(p);
    return w.format == Format::f16 ? f16(p[0] | uint(p[1]) << 8) : bf16(p[0] | uint(p[1]) << 8);
}

}  // namespace spillway
