// A matrix as a checkpoint stores it.
#pragma once

#include <cstdint>

#include "format/decode.h"

namespace spillway {

enum class Format { f32, f16, bf16, mxfp4 };
constexpr int kFormats = 4;

// MXFP4: column 2j is the low nibble of byte j, and each run of 32 columns has one e8m0 scale. That
// is the whole value; nothing scales a row on top of it.
constexpr int kGroupCols = 32;

struct Weight {  // borrows; may be unaligned
    Format format = Format::f32;
    const uint8_t* codes = nullptr;   // [rows, code_bytes(cols)]
    const uint8_t* scales = nullptr;  // [rows, scale_bytes(cols)]
    int64_t rows = 0, cols = 0;
};

// Bytes that the first `cols` columns of a row take.
SHARED_CONSTEXPR int64_t code_bytes(Format format, int64_t cols) {
    return format == Format::mxfp4 ? (cols + 1) >> 1 : format == Format::f32 ? cols * 4 : cols * 2;
}

SHARED_CONSTEXPR int64_t scale_bytes(Format format, int64_t cols) {
    return format == Format::mxfp4 ? (cols + kGroupCols - 1) / kGroupCols : 0;
}

SHARED_CONSTEXPR int64_t weight_bytes(const Weight& w) {
    return w.rows * (code_bytes(w.format, w.cols) + scale_bytes(w.format, w.cols));
}

SHARED_CONSTEXPR Weight weight_rows(const Weight& w, int64_t first, int64_t count) {
    return {w.format, w.codes + first * code_bytes(w.format, w.cols),
            w.scales + first * scale_bytes(w.format, w.cols), count, w.cols};
}

// One value, the slow and plain way.
SHARED_FUNCTION float weight_at(const Weight& w, int64_t row, int64_t col) {
    const Weight r = weight_rows(w, row, 1);
    if (w.format == Format::mxfp4)
        return e2m1(r.codes[col / 2] >> (col % 2 * 4)) * e8m0(r.scales[col / kGroupCols]);
    const uint8_t* p = r.codes + code_bytes(w.format, col);
    const uint low = p[0] | uint(p[1]) << 8;
    if (w.format == Format::f32) return uintBitsToFloat(low | uint(p[2]) << 16 | uint(p[3]) << 24);
    return w.format == Format::f16 ? f16(low) : bf16(low);
}

}  // namespace spillway
