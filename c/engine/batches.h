// A pass's spans and tokens, cut into the batches of its parts.
#pragma once

#include <deque>

#include "plan/plan.h"

namespace spillway {

struct BatchLists {
    std::vector<Span> spans;
    std::vector<int32_t> tokens, output_rows, span_rows;
    // For each span of a forward pass, the first position whose logits are wanted, or after which its state
    // is.
    std::vector<int64_t> wanted_positions;
};

struct PassBatches {
    PassShape shape;
    std::vector<Batch> batches;
    std::deque<BatchLists> lists;  // that the batches borrow; there may be more
    int64_t indexer_slices = 0;    // the most that one batch takes
};

// `all` has the whole pass, and `indexer` the host's memory. A long pass is cut into chunks. A short one of
// several spans is cut into two groups, if the CPU's experts take long enough to hide the GPU's reading the
// trunk twice.
void cut_batches(const Network& network, const Plan& plan, PassKind kind, const BatchLists& all,
                 const IndexerScratch& indexer, PassBatches& pass);

}  // namespace spillway
