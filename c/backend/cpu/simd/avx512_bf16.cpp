#include "backend/cpu/simd/isa_avx512.h"

#include "backend/cpu/simd/codecs_bf16.h"
#include "backend/cpu/simd/table.h"

constinit const spillway::Kernels spillway::kAvx512Bf16Kernels =
    kernel_table<Bf16PairCodec, Fp8PairCodec>("avx512-bf16");
