#include "backend/cpu/simd/isa_avx2.h"

#include "backend/cpu/simd/gemm_fp8.h"
#include "backend/cpu/simd/table.h"

constinit const spillway::Kernels spillway::kAvx2Kernels = with_short_gemms(kernel_table("avx2"));
