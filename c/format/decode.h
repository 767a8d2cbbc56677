// What the bits of a weight mean. This is the one definition for every backend, so it is written in
// what C++, CUDA, HIP and GLSL have in common, and computes rather than looks up: a constant table
// would have to be initialised in each device's every translation unit.
#ifndef SPILLWAY_FORMAT_DECODE_H
#define SPILLWAY_FORMAT_DECODE_H

#ifdef __cplusplus
#if defined(__CUDACC__) || defined(__HIPCC__)
#define SHARED_FUNCTION static inline __host__ __device__
#else
#define SHARED_FUNCTION static inline
#endif
#define SHARED_CONSTEXPR SHARED_FUNCTION constexpr
#define CONST static constexpr
namespace spillway {
using uint = unsigned;
SHARED_FUNCTION float uintBitsToFloat(uint bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}
#else
#define SHARED_FUNCTION
#define SHARED_CONSTEXPR
#define CONST const
#endif

CONST int kGroupCols = 32, kBlockSide = 128;  // what shares a scale: see weight.h

// Adding it to a small float leaves the nearest integer in the low bits.
CONST float kRounder = 12582912.0f;

// Of a group of inputs that is rounded to int8: below this largest magnitude, all become 0.
CONST float kLeastInt8Magnitude = 1e-30f;

// Twice an e2m1 value, which makes it whole: codes 0 to 7 give 0 1 2 3 4 6 8 12, and bit 3 negates.
SHARED_CONSTEXPR int e2m1_doubled(uint code) {
    uint exponent = (code >> 1) & 3u;
    uint mantissa = code & 1u;
    int magnitude = int(exponent == 0u ? mantissa : (2u + mantissa) << (exponent - 1u));
    return (code & 8u) != 0u ? -magnitude : magnitude;
}

SHARED_FUNCTION float e2m1(uint code) { return 0.5f * float(e2m1_doubled(code)); }

// The sixteen levels of q4, in rising order: -32 -27 -21 -16 -12 -9 -6 -3 0 2 5 8 11 15 20 27. They were
// fitted to bell-shaped weights for the least squared error; a negative scale mirrors them.
SHARED_CONSTEXPR int q4_level(uint code) {
    uint low = (code & 4u) != 0u ? 0x1d1a1714u : 0x100b0500u;
    uint high = (code & 4u) != 0u ? 0x3b342f2bu : 0x28252220u;
    return int(((code & 8u) != 0u ? high : low) >> (code & 3u) * 8u & 255u) - 32;
}

// 2^(s - 127), as the bit pattern s << 23: 0 gives +0, 127 gives 1 and 255 gives +inf.
SHARED_FUNCTION float e8m0(uint s) { return uintBitsToFloat(s << 23); }

SHARED_FUNCTION float bf16(uint bits) { return uintBitsToFloat(bits << 16); }

SHARED_FUNCTION float f16(uint bits) {
    uint exponent = (bits >> 10) & 31u;
    uint mantissa = bits & 1023u;
    uint widened = (exponent == 31u ? 255u : exponent + 112u) << 23 | mantissa << 13;
    float magnitude = exponent == 0u ? float(mantissa) / 16777216.0f : uintBitsToFloat(widened);
    return (bits & 0x8000u) != 0u ? -magnitude : magnitude;
}

// Sign, four exponent bits and three mantissa bits: placed at the top of an f16's, they read 256 times too
// small. Codes 0x7f and 0xff, which the standard keeps for NaN and no checkpoint holds, read as +-480.
SHARED_FUNCTION float e4m3(uint code) { return 256.0f * f16((code & 0x80u) << 8 | (code & 0x7fu) << 7); }

// The same value without its sign, as BF16 bits. A subnormal's leading one becomes the implicit bit.
SHARED_CONSTEXPR uint e4m3_magnitude_as_bf16(uint code) {
    uint magnitude = code & 0x7fu;
    uint shift = magnitude >= 8u ? 0u : magnitude >= 4u ? 1u : magnitude >= 2u ? 2u : 3u;
    return magnitude == 0u ? 0u : ((magnitude << shift) + ((120u - shift) << 3)) << 4;
}

#ifdef __cplusplus
}  // namespace spillway
#endif
#endif
