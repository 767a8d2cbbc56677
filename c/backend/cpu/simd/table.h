// Gathers the kernels, as compiled for the instruction set whose isa_*.h was included first.
#pragma once

#include "backend/cpu/simd/codecs.h"
#include "backend/cpu/simd/gemm_vectors.h"
#include "backend/cpu/simd/matmul.h"
#include "backend/cpu/simd/rows.h"
#include "backend/cpu/simd/sample.h"
#include "backend/cpu/simd/transposed_matmul.h"

namespace spillway {
namespace {

template <class C>
constexpr MatmulKernels kFloatKernels = {kMatmul<C>, vector_gemm<FloatMath<C>>()};

template <Format F>
constexpr MatmulKernels kExactKernels = kFloatKernels<FloatCodec<F>>;

// The GEMM sums a group in one round. A format that needs two, as q4 does on AVX2, would be slower in a GEMM,
// and keeps the ordered kernel.
template <class C>
constexpr MatmulKernels kIntegerKernels = [] {
    if constexpr (has_nibbles(C::kFormat) && 1 < kNibbleTurns<C::kFormat>)
        return MatmulKernels{kMatmul<C>, kMatmul<C>};
    else
        return MatmulKernels{kMatmul<C>, vector_gemm<IntegerMath<C::kFormat>>()};
}();

constexpr Kernels kernel_table(const char* name, const QuantKernels& quants) {
    return {
        .name = name,
        .exact = {kExactKernels<Format::f32>, kExactKernels<Format::f16>, kExactKernels<Format::bf16>,
                  kExactKernels<Format::mxfp4>, kExactKernels<Format::fp8>, kExactKernels<Format::q8>,
                  kExactKernels<Format::q4>, kExactKernels<Format::mxfp8>},
        .rounded = {kExactKernels<Format::f32>, kExactKernels<Format::f16>, kExactKernels<Format::bf16>,
                    kIntegerKernels<NibbleCodec<Format::mxfp4>>, kExactKernels<Format::fp8>,
                    kIntegerKernels<ByteCodec>, kIntegerKernels<NibbleCodec<Format::q4>>,
                    kExactKernels<Format::mxfp8>},
        .quants = &quants,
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
