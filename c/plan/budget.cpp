#include "plan/budget.h"

#include <algorithm>

#include "base/memory.h"

namespace spillway {

constexpr int64_t kMaxPassScores = 1 << 27;      // a request that exceeds it has a pass to itself
constexpr int64_t kMinSlicedScores = 8'000'000;  // fewer are not worth slicing
constexpr int64_t kAlignCols = 256;

Status next_pass(std::span<const PassRequest> requests, const WorkspaceRows& workspace, size_t* count) {
    const int64_t limit = std::min(workspace.attention, workspace.indexer);
    if (requests[0].context > limit)
        return fail("a context of %ld tokens does not fit the prefill workspace of %ld", requests[0].context,
                    limit);
    PassRequest sum = requests[0];
    for (*count = 1; *count < requests.size(); ++*count) {
        sum = {sum.rows + requests[*count].rows, sum.context + requests[*count].context};
        if (sum.context > limit || sum.rows * sum.context > kMaxPassScores) break;
    }
    return {};
}

int64_t indexer_budget_bytes(double fraction, int64_t free_bytes, int64_t total_bytes) {
    return std::max<int64_t>(1, std::min(int64_t(fraction * double(free_bytes)), total_bytes * 3 / 10));
}

static int64_t score_row_bytes(int64_t cols) {
    return int64_t(sizeof(float)) * round_up(std::max<int64_t>(cols, 1), kAlignCols);
}

Slicing slice_scores(int64_t rows, int64_t cols, int64_t budget_bytes) {
    const int64_t row_bytes = score_row_bytes(cols);
    const int64_t slice_rows =
        rows * cols < kMinSlicedScores ? rows : std::clamp<int64_t>(budget_bytes / row_bytes, 1, rows);
    return {slice_rows, row_bytes, ceil_div(rows, slice_rows)};
}

int64_t score_buffer_bytes(int64_t max_rows, int64_t max_cols, int64_t budget_bytes) {
    const int64_t unsliced_bytes = int64_t(sizeof(float)) * (kMinSlicedScores + max_rows * kAlignCols);
    return std::min(max_rows * score_row_bytes(max_cols),
                    std::max({budget_bytes, unsliced_bytes, score_row_bytes(max_cols)}));
}

}  // namespace spillway
