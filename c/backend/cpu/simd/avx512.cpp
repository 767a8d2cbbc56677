#include "backend/cpu/simd/isa_avx512.h"

#include "backend/cpu/simd/table.h"

constinit const spillway::Kernels spillway::kAvx512Kernels = kernel_table("avx512");
