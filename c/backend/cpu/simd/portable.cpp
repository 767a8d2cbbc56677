#include "backend/cpu/simd/isa_portable.h"

#include "backend/cpu/simd/table.h"

constinit const spillway::Kernels spillway::kPortableKernels = kernel_table("portable");
