#include "backend/cpu/simd/isa_neon.h"

#include "backend/cpu/simd/quants.h"
#include "backend/cpu/simd/table.h"

constexpr spillway::QuantKernels kQuants = spillway::quant_table();
constinit const spillway::Kernels spillway::kNeonKernels = kernel_table("neon-dotprod", kQuants);
