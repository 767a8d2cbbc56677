// A pass's spans and tokens, cut into the batches of its parts.
#pragma once

#include <deque>

#include "plan/plan.h"

namespace spillway {

struct BatchLists {
    std::vector<Span> spans;
    std::vector<int32_t> tokens, output_rows, span_rows;
    // For each span of a forward pass, the first position whose logits or complete state the caller needs.
    std::vector<int64_t> wanted_positions;
};

struct PassBatches {
    PassShape shape;
    std::vector<Batch> batches;
    std::deque<BatchLists> lists;  // the batches point into these; spare ones are kept for reuse
    int64_t indexer_slices = 0;    // the most that one batch takes
};

// `all` lists the whole pass, and `indexer` is the host's scratch. A long pass is cut into chunks. A short
// one of several spans is cut into two groups if the CPU's experts take long enough to hide that the GPU then
// reads the trunk twice.
void cut_batches(const Network& network, const Plan& plan, PassKind kind, const BatchLists& all,
                 const IndexerScratch& indexer, PassBatches& pass);

}  // namespace spillway
