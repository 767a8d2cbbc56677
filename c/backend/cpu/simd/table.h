// Gathers the kernels, as compiled for the instruction set whose isa_*.h was included first.
#pragma once

#include "backend/cpu/simd/codecs.h"
#include "backend/cpu/simd/matmul.h"
#include "backend/cpu/simd/rows.h"
#include "backend/cpu/simd/sample.h"
#include "backend/cpu/simd/transposed_matmul.h"

namespace spillway {
namespace {

template <class Bf16Codec = FloatCodec<Format::bf16>, class Fp8Codec = FloatCodec<Format::fp8>>
constexpr Kernels kernel_table(const char* name) {
    constexpr MatmulKernel f32 = kMatmul<FloatCodec<Format::f32>>, f16 = kMatmul<FloatCodec<Format::f16>>;
    return {
        .name = name,
        .exact = {f32, f16, kMatmul<FloatCodec<Format::bf16>>, kMatmul<FloatCodec<Format::mxfp4>>,
                  kMatmul<FloatCodec<Format::fp8>>, kMatmul<FloatCodec<Format::q8>>,
                  kMatmul<FloatCodec<Format::q4>>},
        .rounded = {f32, f16, kMatmul<Bf16Codec>, kMatmul<NibbleCodec<Format::mxfp4>>, kMatmul<Fp8Codec>,
                    kMatmul<ByteCodec>, kMatmul<NibbleCodec<Format::q4>>},
        .transposed_matmul = transposed_matmul,
        .dot = row_dot,
        .max = row_max,
        .exp = row_exp,
        .sigmoid = row_sigmoid,
        .gate = row_gate,
        .activate = row_activate,
        .to_f16 = row_to_f16,
        .stream_read = stream_read,
        .range = row_range,
        .forbid = row_forbid,
        .weigh = row_weigh,
        .mass = row_mass,
        .keep_between = row_keep_between,
    };
}

}  // namespace
}  // namespace spillway
