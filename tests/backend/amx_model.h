#pragma once

#include "backend/cpu/kernels.h"

namespace spillway {

// Only for a processor that runs the avx512-bf16 kernels.
Kernels modelled_amx_kernels();

}  // namespace spillway
