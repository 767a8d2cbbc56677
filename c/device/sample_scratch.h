// The sizes of the scratch memory that a GPU needs for sampling.
#pragma once

#include <algorithm>
#include <cstdint>

namespace spillway {

constexpr int64_t kSampledTogether = 64;        // the most rows in one launch
constexpr int64_t kSampleWorkBytes = 81 << 10;  // for each of those rows

// Enough to sample `rows` plain rows at once, or one row with every option: four copies of its logits or
// masses, an adjustment for each id, and a mask.
constexpr int64_t sample_scratch_bytes(int64_t rows, int64_t vocab) {
    return std::min(rows, kSampledTogether) * kSampleWorkBytes + (4 * 4 + 12 + 1) * vocab;
}

}  // namespace spillway
