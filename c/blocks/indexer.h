// The sparse indexer: a cheap attention of its own that picks the cached rows worth a real one.
#pragma once

#include "base/json.h"
#include "state/layout.h"
#include "step/step.h"
#include "store/binder.h"

namespace spillway {

struct IndexerConfig {
    int64_t heads, dim;
    int64_t top_k;     // of keys; 0 if there is no indexer
    int64_t pool = 1;  // positions for each key
    float key_eps = 1e-6f;
};

IndexerConfig indexer_config(const Fields& f, int64_t rope_cols, const char* heads_key = "index_n_heads");
// Gives each key a pool of positions. A config's top_k counts positions, and from then on it counts pools.
void read_index_pool(const Fields& f, const char* key, IndexerConfig& c);

inline Selection new_selection(Step& s, const IndexerConfig& c) {
    return c.top_k ? blank_selection(s, c.top_k, c.pool) : Selection{};
}

struct IndexerQuery {
    Weight q;        // [heads dim, q_rank]
    Weight weights;  // [heads, D]
};

IndexerQuery bind_indexer_query(Binder& b, const std::string& prefix, const IndexerConfig& c, int64_t q_rank,
                                int64_t hidden, Listed listed);
// Fills in op.q and op.weights.
void run_indexer(Step& s, IndexerOp op, const Tensor& x, const Tensor& q_latent, const IndexerQuery& w,
                 const Rotation& rotation);

// The indexer beside latent attention. A key is a normed projection of its position, or a gated sum of those
// of its pool.
struct Indexer {
    IndexerQuery query;
    Weight key;  // [dim, D]
    Vector key_gain, key_bias;
    Weight pool_gate;      // [dim, D]
    Vector position_bias;  // [pool, dim]
    Ring open_keys, open_gates;
    Paged keys;
};

Indexer bind_indexer(Binder& b, StateLayout& state, const std::string& prefix, const IndexerConfig& c,
                     int64_t q_rank, int64_t hidden, Listed listed = {});
void cache_index_keys(Step& s, const Tensor& x, const Indexer& w, const IndexerConfig& c,
                      const Rotation& rotation);
// Caches the step's keys, and selects.
void index_positions(Step& s, const Selection& selection, const Tensor& x, const Tensor& q_latent,
                     const Indexer& w, const IndexerConfig& c, const Rotation& rotation = {});

}  // namespace spillway
