#include "backend/cpu/simd/isa_neon.h"

#include "backend/cpu/simd/table.h"

constinit const spillway::Kernels spillway::kNeonKernels = kernel_table("neon-dotprod");
