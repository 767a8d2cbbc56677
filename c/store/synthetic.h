// Seeded random weights. A tensor's bytes depend on the seed, its name and its shape, on any machine.
#pragma once

#include "base/pool.h"
#include "store/binder.h"

namespace spillway {

// Fills weight_bytes of memory with a random matrix, scaled so that a matmul preserves its input's magnitude.
Weight synthesize(Pool& pool, Format format, int64_t rows, int64_t cols, uint64_t seed, uint8_t* memory);

// Writes a shard for each layer and one for the rest, then their index.
Status write_synthetic_shards(Pool& pool, const std::string& folder, std::span<const ListedTensor> listing,
                              uint64_t seed, const Monitor& monitor);

}  // namespace spillway
