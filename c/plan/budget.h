// The two bounds that keep a sparse-attention model's scratch finite, however long the prompts. Neither
// changes a result: one decides how requests are packed into passes, the other how scores are sliced.
#pragma once

#include <cstdint>
#include <span>

#include "base/status.h"

namespace spillway {

constexpr int64_t kMinWorkspaceFactor = 2;
constexpr double kDefaultIndexerFraction = 0.2;

// `given`, unless it is 0. Resolve it once: a context lowered afterwards must not raise it.
constexpr int64_t workspace_factor(int64_t given, int64_t context) {
    return given ? given : context <= 262144 ? 5 : 2;
}

// Bounds on the summed context of the requests in one pass.
struct WorkspaceRows {
    int64_t attention, indexer;
};

// An indexer key takes an eighth of the bytes of a latent row.
constexpr WorkspaceRows workspace_rows(int64_t factor, int64_t context) {
    return {factor * context, 8 * factor * context};
}

struct PassRequest {
    int64_t rows, context;  // the context includes the rows
};

// How many requests, from the first, share the next pass. A request's context is never divided.
Status next_pass(std::span<const PassRequest> requests, const WorkspaceRows& workspace, size_t* count);

int64_t indexer_budget_bytes(double fraction, int64_t free_bytes, int64_t total_bytes);

struct Slicing {
    int64_t slice_rows, row_bytes, slices;
};

// For a score matrix of `rows` queries by `cols` keys.
Slicing slice_scores(int64_t rows, int64_t cols, int64_t budget_bytes);
// Enough for a slice of any matrix up to that size.
int64_t score_buffer_bytes(int64_t max_rows, int64_t max_cols, int64_t budget_bytes);

}  // namespace spillway
