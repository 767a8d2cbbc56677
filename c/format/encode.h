// Rounding floats to 16 bits: to nearest, ties to even. For activations and caches, never for weights
// that a checkpoint brought.
#pragma once

#include <cstdint>

#include "format/decode.h"

namespace spillway {

SHARED_FUNCTION uint16_t to_bf16(float value) {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fc0 : uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

SHARED_FUNCTION uint16_t to_f16(float value) {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    const uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude >= 0x47800000) return uint16_t(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (magnitude < 0x38800000)  // subnormal: adding 0.5 rounds to a multiple of 2^-24
        return uint16_t(sign | (__builtin_bit_cast(uint32_t, uintBitsToFloat(magnitude) + 0.5f) & 0x7ff));
    return uint16_t(sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

}  // namespace spillway
