// driver.h on the CUDA runtime, or on HIP's.
#pragma once

#include <unordered_map>

#include "backend/gpu/driver.h"

namespace spillway {

struct Driver {
    int index;
    GPU(Stream_t) streams[2] = {};                       // for each Lane
    bool overlaps = false;                               // a kernel may start while the one before it runs
    std::unordered_map<const void*, int> prepared = {};  // kernels, with the most threads that each may have
};

Status checked(GPU(Error_t) error, const char* doing);

// For arguments that are too large for a Launch.
Status start_kernel(Driver& driver, const KernelHandle& kernel, const Grid& grid, const void* arguments);

// sample.cpp
Status sample_rows(void* self, std::span<const SampleRow> rows, int32_t* tokens);

}  // namespace spillway
