#include "backend/cpu/simd/isa_avx512.h"

#include "backend/cpu/simd/gemm_fp8.h"
#include "backend/cpu/simd/quants.h"
#include "backend/cpu/simd/table.h"

constexpr spillway::QuantKernels kQuants = spillway::quant_table();
constinit const spillway::Kernels spillway::kAvx512Kernels =
    with_short_gemms(kernel_table("avx512", kQuants));
