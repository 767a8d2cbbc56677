#include "backend/cpu/simd/isa_avx2.h"

#include "backend/cpu/simd/table.h"

constinit const spillway::Kernels spillway::kAvx2Kernels = kernel_table("avx2");
