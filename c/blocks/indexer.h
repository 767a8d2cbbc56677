// The sparse indexer: a cheap attention of its own that picks the cached rows worth a real one.
// Each family makes the keys in its own way.
#pragma once

#include "base/json.h"
#include "step/step.h"

namespace spillway {

struct IndexerConfig {
    int64_t heads, dim, top_k;
};

struct IndexerQuery {
    Weight q;        // [heads dim, q_rank]
    Weight weights;  // [heads, D]
};

inline IndexerConfig indexer_config(const Fields& f, int64_t rope_cols) {
    return {integer(f, "index_n_heads", 1, kMaxIndexerHeads),
            integer(f, "index_head_dim", std::max<int64_t>(rope_cols, 1), kMaxIndexerWidth),
            integer(f, "index_topk", 1, kMaxChosenKeys)};
}

// The vendors scale the weights by a positive constant, which changes no ranking.
inline void run_indexer(Step& s, const Selection& selection, const Tensor& x, const Tensor& q_latent,
                        const IndexerQuery& w, const Rotation& rotation, const Paged& keys) {
    const Tensor q = linear(s, q_latent, w.q);
    rope(s, q, rotation);
    select_keys(s, selection, q, exact_linear(s, x, w.weights), keys);
}

}  // namespace spillway
