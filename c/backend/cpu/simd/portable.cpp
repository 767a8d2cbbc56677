#include "backend/cpu/simd/isa_portable.h"

#include "backend/cpu/simd/quants.h"
#include "backend/cpu/simd/table.h"

constexpr spillway::QuantKernels kQuants = spillway::quant_table();
constinit const spillway::Kernels spillway::kPortableKernels = kernel_table("portable", kQuants);
