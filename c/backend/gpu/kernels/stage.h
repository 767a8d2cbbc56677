// Writing a matmul's inputs in the forms of staging.h.
#ifndef SPILLWAY_KERNELS_STAGE_H
#define SPILLWAY_KERNELS_STAGE_H

#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/staging.h"

#if SPILLWAY_NVIDIA
#include "backend/gpu/nvidia/staging.h"
#endif

DEVICE_CODE_BEGIN

#if !SPILLWAY_NVIDIA
// Only kAsBf16 is written on the side by whatever computes the values.
DEVICE void store_staged(StagedResults to, int token, int col, float value) {}
DEVICE void store_staged(StagedResults to, int token, int col, vec4 values) {}
DEVICE void stage_bf16(Address row, int cols, int col, vec4 low, vec4 high, Staging staging, int terms) {}
DEVICE void stage_fp8(Address row, int col, vec4 values, Staging staging) {}
#endif

// As the CPU's instruction does it: to the nearest even, and denormals to zero.
DEVICE vec4 round_to_bf16(vec4 values) {
    UNROLLED (i, 4) {
        const uint bits = floatBitsToUint(values[i]);
        const uint rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u;
        if (is_finite(values[i])) values[i] = uintBitsToFloat((bits & 0x7f800000u) == 0u ? 0u : rounded);
    }
    return values;
}

DEVICE uint int8_word(vec4 values, float multiplier) {
    uint word = 0u;
    UNROLLED (i, 4) word |= (floatBitsToUint(values[i] * multiplier + kRounder) & 255u) << 8 * i;
    return word;
}

// As the bits of a float. Comparing those keeps a NaN.
DEVICE int largest_magnitude(vec4 values) {
    int top = 0;
    UNROLLED (i, 4) top = max(top, int(floatBitsToUint(values[i]) & 0x7fffffffu));
    return top;
}

// Eight columns from `col` on, as floats or int8. A whole warp calls it, with four neighbours for each group,
// and those that are not `is_real` store nothing.
DEVICE void stage_eight(Address row, int cols, int col, vec4 low, vec4 high, Staging staging, bool is_real) {
    if (staging.form != kAsInt8) {
        if (!is_real) return;
        AT(Vec4s(row), col / 4) = staging.form == kAsFloats ? low : round_to_bf16(low);
        AT(Vec4s(row), col / 4 + 1) = staging.form == kAsFloats ? high : round_to_bf16(high);
        return;
    }
    int top = max(largest_magnitude(low), largest_magnitude(high));
    top = max(top, exchange(top, 1));
    top = max(top, exchange(top, 2));
    if (!is_real) return;
    const float largest = uintBitsToFloat(uint(top));
    const float multiplier = largest > kLeastInt8Magnitude ? exact_divide(127.0f, largest) : 0.0f;
    const bool splits = kSplitsNibbles && staging.nibbles;
    AT(Uvec2s(row), col / 8) =
        uvec2(int8_word(splits ? vec4(low.x, low.z, high.x, high.z) : low, multiplier),
              int8_word(splits ? vec4(low.y, low.w, high.y, high.w) : high, multiplier));
    if (col % kGroupCols == 0) AT(Floats(row + cols), col / kGroupCols) = exact_divide(largest, 127.0f);
}

// Likewise a whole row, by the whole block.
DEVICE void stage_row(Address row, Floats x, int cols, Staging staging) {
    ROLLED for (int first = 0; first < cols; first += 8 * thread_count()) {
        const int col = first + 8 * thread_index();
        stage_eight(row, cols, col, load_some(x, col, cols), load_some(x, col + 4, cols), staging,
                    col < cols);
    }
}

// The order of kAsF16.
DEVICE uvec4 f16_pairs(vec4 low, vec4 high) {
    return uvec4(f16_pair(low.x, high.x), f16_pair(low.y, high.y), f16_pair(low.z, high.z),
                 f16_pair(low.w, high.w));
}

DEVICE_CODE_END
#endif
