// The primitives of simd/, for NEON with dot products. isa_portable.h documents them.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace spillway {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr int64_t kL2Bytes = 512 << 10;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Quad = Floats;

constexpr bool kFusesMultiplyAdd = true;
inline Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Ints repeat_lane_bytes(const uint8_t* p) {
    int32_t bytes;
    __builtin_memcpy(&bytes, p, sizeof bytes);
    return vdupq_n_s32(bytes);
}
inline Ints widen_i8(const uint8_t* p) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8(int8x16_t(repeat_lane_bytes(p))))));
}
inline Ints widen_u16(const uint8_t* p) { return Ints(vmovl_u16(vreinterpret_u16_u8(vld1_u8(p)))); }
inline Floats widen_f16(const uint8_t* p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
inline void narrow_f16(uint8_t* p, Floats x) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32(x))); }
inline Ints lookup(Ints table, Ints index) { return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index))); }

inline Ints load_quads(const uint8_t* p, int64_t /*stride*/) { return Ints(vld1q_u8(p)); }
inline Ints zip_low(Ints a, Ints b) { return vzip1q_s32(a, b); }
inline Ints zip_high(Ints a, Ints b) { return vzip2q_s32(a, b); }

inline Quad fold_quads(Floats x) { return x; }

constexpr int64_t kMaxByteDot = INT32_MAX, kMaxByteDotCode = 127;

inline Ints signed_dot(Ints sum, Ints s, Ints t) { return vdotq_s32(sum, int8x16_t(s), int8x16_t(t)); }

inline Ints byte_dot(Ints sum, Ints u, Ints s) { return signed_dot(sum, u, s); }
inline Ints byte_dot_total(Ints sum) { return sum; }

}  // namespace
}  // namespace spillway
