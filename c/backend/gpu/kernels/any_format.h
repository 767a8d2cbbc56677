// One weight of any format and at any column, the slow and plain way.
#ifndef SPILLWAY_KERNELS_ANY_FORMAT_H
#define SPILLWAY_KERNELS_ANY_FORMAT_H

#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/operands.h"

DEVICE_CODE_BEGIN

// The raw bits of the scale of this column.
DEVICE uint load_scale(Format format, WeightRow row, int col) {
    if (format == kMxfp4 || format == kMxfp8) return uint(AT(row.scales, uint(col) / uint(kGroupCols)));
    if (format == kFp8) return AT(Words(row.scales), uint(col) / uint(kBlockSide));
    if (format == kQ8 || format == kQ4) return uint(AT(Halves(row.scales), uint(col) / uint(kGroupCols)));
    return 0u;
}

DEVICE float scale_value(Format format, uint stored) {
    if (format == kMxfp4 || format == kMxfp8) return e8m0(stored);
    if (format == kFp8) return uintBitsToFloat(stored);
    return format == kQ8 || format == kQ4 ? bf16(stored) : 1.0f;
}

OUT_OF_LINE float weight_at(Format format, WeightRow row, int col) {
    if (format == kF32) return AT(Floats(row.codes), col);
    if (format == kF16) return f16(uint(AT(Halves(row.codes), col)));
    if (format == kBf16) return bf16(uint(AT(Halves(row.codes), col)));
    const bool is_nibble = format == kMxfp4 || format == kQ4;
    const uint code = uint(AT(row.codes, is_nibble ? col / 2 : col)) >> (is_nibble ? col % 2 * 4 : 0);
    const float value = format == kMxfp4 ? e2m1(code)
                        : format == kQ4  ? float(q4_level(code))
                        : format == kQ8  ? float(int(code << 24) >> 24)
                                         : e4m3(code);
    return value * scale_value(format, load_scale(format, row, col));
}

DEVICE_CODE_END
#endif
