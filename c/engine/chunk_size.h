// How many rows of a prompt may join a step that running answers are waiting for.
#pragma once

#include <algorithm>

#include "base/memory.h"
#include "device/batch.h"

namespace spillway {

constexpr int64_t kShallowPosition = 1024;  // up to here, attention adds little to the cost of a row

struct ChunkSize {
    int64_t rows = 4 * kShortSpanRows;  // that fit the allowed time at this position
    int64_t position = kShallowPosition;
    double decode_step_seconds = 0;  // of the last step without prompts
};

// Prompts may slow the answers beside them to a quarter of their rate, or to five tokens a second.
inline double allowed_step_seconds(const ChunkSize& size) {
    return std::max(0.2, 4 * size.decode_step_seconds);
}

// The cost of a row grows at most in proportion to its position.
inline int64_t chunk_rows(const ChunkSize& size, int64_t position) {
    return round_up(ceil_div(size.rows * size.position, std::max(size.position, position)), kShortSpanRows);
}

// Records that a step with `rows` at `position` took `seconds`. A fast step raises the size only if it was
// full.
inline void note_chunk(ChunkSize& size, int64_t position, double rows, bool was_full, double seconds) {
    const double allowed_seconds = allowed_step_seconds(size);
    if (!was_full && seconds <= allowed_seconds) return;
    size.rows = std::max<int64_t>(1, int64_t(rows * std::min(2.0, 0.75 * allowed_seconds / seconds)));
    size.position = std::max(kShallowPosition, position);
}

}  // namespace spillway
