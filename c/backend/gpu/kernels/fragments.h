// Matrices of 16 by 16 that a wave holds between its lanes, and multiplies on the matrix cores. A kernel
// includes this after `tile`, its shared array of uvec4, in whose elements `at` and `stride` count. Each has
// eight waves.
//
//   Left  load_left(at, stride)              F16 [m, k], from rows of m
//   Right load_right(at, stride)             F16 [k, n], from rows of n
//   Right load_right_by_rows(at, stride)     the same, from rows of k
//   Sums  zero_sums(), load_sums(at, stride) float [m, n], from rows of m
//   void  store_sums(sums, at, stride)
//   Sums  multiply_add(left, right, sums)
//   Sums  scaled(sums, factor)               by a float, or element by element by other Sums

DEVICE vec4 as_floats(uvec4 v) {
    return vec4(uintBitsToFloat(v.x), uintBitsToFloat(v.y), uintBitsToFloat(v.z), uintBitsToFloat(v.w));
}

DEVICE uvec4 as_words(vec4 v) {
    return uvec4(floatBitsToUint(v.x), floatBitsToUint(v.y), floatBitsToUint(v.z), floatBitsToUint(v.w));
}

#if defined(COOPERATIVE_MATRIX)
#include "backend/gpu/vulkan/fragments.glsl"
#elif defined(MATRIX_CORES)
#include "backend/gpu/cuda/fragments.h"
#else
#include "backend/gpu/kernels/plain_fragments.h"
#endif

#if defined(COOPERATIVE_MATRIX) || defined(MATRIX_CORES)
CONST bool kHasMatrixCores = true;
#else
CONST bool kHasMatrixCores = false;
#endif

CONST int kThreads = 8 * kWaveSize, kLeastBlocks = kWaveSize == 32 ? 2 : 1;

DEVICE int wave_index() { return int(uint(thread_index()) / uint(kWaveSize)); }
