#include "backend/cpu/simd/isa_amx.h"
#include "backend/cpu/simd/isa_avx512.h"

#include "backend/cpu/simd/gemm_amx.h"

const spillway::Kernels& spillway::amx_kernels() {
    static const Kernels kernels = with_amx(kAvx512Bf16Kernels);
    return kernels;
}
