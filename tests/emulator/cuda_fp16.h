// A half is its bits.
#pragma once

#include "format/encode.h"

// NOLINTBEGIN: the names are CUDA's
inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }
inline float __half2float(uint16_t bits) { return spillway::f16(bits); }
// NOLINTEND
