// Wrappers for AMD instructions. Those that NVIDIA has too are named as in nvidia/ptx.h.
//
// The matrix cores multiply A [m, k] by B [k, n], all of 16. Lane l has row l % 16 of A and that column of B,
// and it has that column of the sums. With g = l / 16:
//            lanes   k of its operands   rows of its sums
//   RDNA 3   32      all                 g, g + 2, ... g + 14
//   RDNA 4   32      any eight, if A's   8 g to 8 g + 7
//                    are B's
//   CDNA     64      4 g to 4 g + 3      4 g to 4 g + 3
#pragma once

#if defined(__GFX11__)
#define MATRIX_CORES RDNA3
#elif defined(__GFX12__)
#define MATRIX_CORES RDNA4
#elif defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define MATRIX_CORES CDNA
#endif

#if defined(MATRIX_CORES) || defined(__gfx906__) || defined(__gfx1011__) || defined(__gfx1012__) || \
    defined(__gfx1030__) || defined(__gfx1031__) || defined(__gfx1032__) || defined(__gfx1034__) || \
    defined(__gfx1035__) || defined(__gfx1036__)
#define PACKED_DOTS
#endif

namespace spillway {

template <class Value, int kCount>
using Packed = Value __attribute__((ext_vector_type(kCount)));

DEVICE void let_next_kernel_start() {}
DEVICE void await_previous_kernel() {}
DEVICE void is_global(const void*) {}
DEVICE void prefetch(const void*) {}

DEVICE uvec4 load_once(const uint8_t* p) {
    const auto v = __builtin_nontemporal_load(reinterpret_cast<const Packed<uint, 4>*>(p));
    return {v.x, v.y, v.z, v.w};
}

// Byte i of `selector` picks byte i from the eight of a and b.
DEVICE uint pick_bytes(uint a, uint b, uint selector) { return __builtin_amdgcn_perm(b, a, selector); }

DEVICE int dot_int8(uint a, uint b, int sum) {
#if defined(__GFX11__) || defined(__GFX12__)
    return __builtin_amdgcn_sudot4(true, int(a), true, int(b), sum, false);
#elif defined(PACKED_DOTS)
    return __builtin_amdgcn_sdot4(int(a), int(b), sum, false);
#else
    UNROLLED (i, 4) sum += int8_t(a >> 8 * i) * int8_t(b >> 8 * i);
    return sum;
#endif
}

DEVICE Packed<_Float16, 2> halves_of(uint pair) { return __builtin_bit_cast(Packed<_Float16, 2>, pair); }

DEVICE float dot_f16(uint a, uint b, float sum) {
#ifdef PACKED_DOTS
    return __builtin_amdgcn_fdot2(halves_of(a), halves_of(b), sum, false);
#else
    return fmaf(halves_of(a).y, halves_of(b).y, fmaf(halves_of(a).x, halves_of(b).x, sum));
#endif
}

DEVICE uint multiply_f16_pairs(uint a, uint b) {
    return __builtin_bit_cast(uint, halves_of(a) * halves_of(b));
}

DEVICE uint f16_pair(float low, float high) {
    const Packed<_Float16, 2> pair = {_Float16(low), _Float16(high)};
    return __builtin_bit_cast(uint, pair);
}

DEVICE void await_flag(const volatile uint32_t* flag) {
    while (*flag == 0) __builtin_amdgcn_s_sleep(1);
    __threadfence_system();
}

#ifdef MATRIX_CORES
// sums += A B
template <int kWords, int kSums>
DEVICE void multiply_matrices(float (&sums)[kSums], const uint (&a)[kWords], const uint (&b)[kWords]) {
    const auto left = __builtin_bit_cast(Packed<_Float16, 2 * kWords>, a);
    const auto right = __builtin_bit_cast(Packed<_Float16, 2 * kWords>, b);
    auto result = __builtin_bit_cast(Packed<float, kSums>, sums);
#if defined(__GFX11__)
    result = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(left, right, result);
#elif defined(__GFX12__)
    result = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(left, right, result);
#else
    result = __builtin_amdgcn_mfma_f32_16x16x16f16(left, right, result, 0, 0, 0);
#endif
    UNROLLED (i, kSums) sums[i] = result[i];
}
#endif

}  // namespace spillway
