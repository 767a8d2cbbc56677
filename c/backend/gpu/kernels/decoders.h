// Weights of the format kFormat, a unit of 16 bytes at a time. A kernel includes this after that constant.
// A weight is its decoded value, times kGrowth, times its unit's scale.

CONST bool kHasNibbles = kFormat == kMxfp4 || kFormat == kQ4;
CONST bool kHasE4m3 = kFormat == kFp8 || kFormat == kMxfp8;
CONST bool kHasLevels = kFormat == kQ8 || kFormat == kQ4;  // whole numbers, under a BF16 scale
CONST int kUnitCols = kHasNibbles ? 32 : kHasE4m3 || kFormat == kQ8 ? 16 : kFormat == kF32 ? 4 : 8;

// Small floats are placed at the top of an F16's exponent and mantissa, where they read too small.
CONST int kGrowth = kFormat == kMxfp4 ? 16384 : kHasE4m3 ? 256 : 1;

struct Unit {
    uvec4 codes;
    uint scale;  // as it is stored
};

DEVICE Unit load_unit(WeightRow row, int index) {
    const Unit unit = {load_once(row.codes + index * 16), load_scale(kFormat, row, index * kUnitCols)};
    return unit;
}

// For rows that are not whole units, kFormat is F32, and weights of any format are decoded as they are
// loaded.
DEVICE Unit load_any_unit(WeightShape shape, WeightRow row, int index, bool is_aligned) {
    if (is_aligned) return load_unit(row, index);
    Unit unit = {uvec4(0u), 0u};
    UNROLLED (i, 4)
        if (4 * index + i < shape.cols)
            unit.codes[i] = floatBitsToUint(weight_at(shape.format, row, 4 * index + i));
    return unit;
}

#include "backend/gpu/kernels/nibbles.h"

// The upper byte of each half, as an F16.
DEVICE uint fp8_pair(uint codes) { return (codes >> 1 & 0x3f803f80u) | (codes & 0x80008000u); }

// The i-th eight columns of MXFP4, e4m3 or F16, in the form and the order of kAsF16.
DEVICE uvec4 decode_f16(Unit unit, int i) {
    uvec4 c = unit.codes;
    if (kFormat == kF16)
        return uvec4(low_halves(c.x, c.z), high_halves(c.x, c.z), low_halves(c.y, c.w),
                     high_halves(c.y, c.w));
    if (kHasE4m3) {
        const uint first = i == 0 ? c.x : c.z, second = i == 0 ? c.y : c.w;
        const uint low = low_halves(first, second), high = high_halves(first, second);
        return uvec4(fp8_pair(low << 8), fp8_pair(low), fp8_pair(high << 8), fp8_pair(high));
    }
    uvec4 pairs;
    UNROLLED (j, 4) {
        const uint nibbles = c[i] >> 4 * j;
        pairs[j] = (nibbles << 9 & 0x0e000e00u) | (nibbles << 12 & 0x80008000u);
    }
    return pairs;
}

// Each byte becomes the last of the float 2^23, which is then taken off.
DEVICE vec4 int8_floats(uint word) {
    vec4 values;
    UNROLLED (j, 4)
        values[j] = uintBitsToFloat(((word ^ 0x80808080u) >> 8 * j & 255u) | 0x4b000000u) - 8388736.0f;
    return values;
}

// The i-th four columns.
DEVICE vec4 decode_floats(Unit unit, int i) {
    if (kFormat == kQ8) return int8_floats(unit.codes[i & 3]);
    if (kFormat == kQ4) {
        const uvec2 levels = nibble_levels(unit.codes[i / 2]);
        if (!kSplitsNibbles) return int8_floats(levels[i % 2]);
        const vec4 mixed =
            int8_floats(i % 2 == 0 ? low_halves(levels.x, levels.y) : high_halves(levels.x, levels.y));
        return vec4(mixed.x, mixed.z, mixed.y, mixed.w);
    }
    vec4 values;
    UNROLLED (j, 4) {
        const uint word = unit.codes[(2 * i + j / 2) & 3];  // of 16-bit floats
        if (kFormat == kF32)
            values[j] = uintBitsToFloat(unit.codes[j]);
        else if (kFormat == kBf16)
            values[j] = uintBitsToFloat(j % 2 == 0 ? word << 16 : word & 0xffff0000u);
        else if (kFormat == kF16)
            values[j] = unpackHalf2x16(word)[j % 2];
        else if (kHasE4m3)
            values[j] = unpackHalf2x16(fp8_pair(unit.codes[i & 3] << (j % 2 == 0 ? 8 : 0)))[j / 2];
        else
            values[j] = unpackHalf2x16(decode_f16(unit, i / 2)[j])[i % 2];
    }
    return values;
}
