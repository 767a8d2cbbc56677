// A layer's GPU as a sampler. It reads logits that lie in the arena from its own copy, and works in its
// scratch.
#pragma once

#include <algorithm>
#include <cstdint>

namespace spillway {

constexpr int64_t kSampledTogether = 64;        // rows, or fewer if the scratch is short of room
constexpr int64_t kSampleWorkBytes = 81 << 10;  // for each

// Enough for so many plain rows at once, and for one that has everything: four copies of its logits or
// masses, an adjustment for each id, and a mask.
constexpr int64_t sample_scratch_bytes(int64_t rows, int64_t vocab) {
    return std::min(rows, kSampledTogether) * kSampleWorkBytes + (4 * 4 + 12 + 1) * vocab;
}

}  // namespace spillway
