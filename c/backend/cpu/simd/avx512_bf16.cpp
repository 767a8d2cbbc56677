#include "backend/cpu/simd/isa_avx512.h"

#include "backend/cpu/simd/codebooks_vbmi.h"
#include "backend/cpu/simd/codecs_bf16.h"
#include "backend/cpu/simd/quants.h"
#include "backend/cpu/simd/table.h"

constexpr spillway::QuantKernels kQuants = spillway::quant_table();
constinit const spillway::Kernels spillway::kAvx512Bf16Kernels = [] {
    Kernels kernels = kernel_table("avx512-bf16", kQuants);
    kernels.rounded[int(Format::bf16)] = kFloatKernels<Bf16PairCodec>;
    kernels.rounded[int(Format::fp8)] = kFloatKernels<Fp8PairCodec<Format::fp8>>;
    kernels.rounded[int(Format::mxfp8)] = {kMatmul<Fp8PairCodec<Format::mxfp8>>,
                                           vector_gemm<FloatMath<Mxfp8PairCodec>>()};
    return kernels;
}();
