// The pages of a checkpoint's mappings that hold some of its weights, as a GPU's driver wants them.
#pragma once

#include "store/checkpoint.h"

namespace spillway {

using FileRange = std::span<const uint8_t>;  // a matrix's codes, or its scales

// Runs of whole pages, in rising order. Each plane lies within one run, unless it is in no shard. Neighbours
// are joined up to `most_bytes`, and two that could not be joined may share a page.
std::vector<std::span<uint8_t>> page_runs(const Checkpoint& checkpoint, std::vector<FileRange> planes,
                                          int64_t most_bytes = INT64_MAX);

}  // namespace spillway
