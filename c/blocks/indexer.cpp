#include "blocks/indexer.h"

#include <bit>

namespace spillway {

IndexerConfig indexer_config(const Fields& f, int64_t rope_cols, const char* heads_key) {
    return {integer(f, heads_key, 1, kMaxIndexerHeads),
            integer(f, "index_head_dim", std::max<int64_t>(rope_cols, 1), kMaxIndexerWidth),
            integer(f, "index_topk", 1, kMaxChosenKeys)};
}

void read_index_pool(const Fields& f, const char* key, IndexerConfig& c) {
    c.pool = integer(f, key, 1, kPageRows);
    expect(
        f, std::has_single_bit(uint64_t(c.pool)) && c.top_k % c.pool == 0, key,
        strf("is %ld; it must be a power of two that divides the indexer's %ld positions", c.pool, c.top_k));
    c.top_k /= c.pool;
}

IndexerQuery bind_indexer_query(Binder& b, const std::string& prefix, const IndexerConfig& c, int64_t q_rank,
                                int64_t hidden, Listed listed) {
    return {bind_matrix(b, prefix + "wq_b", {c.heads * c.dim, q_rank}, listed),
            bind_matrix(b, prefix + "weights_proj", {c.heads, hidden}, kExact)};
}

// The vendors scale the weights by a positive constant, which changes no ranking.
void run_indexer(Step& s, IndexerOp op, const Tensor& x, const Tensor& q_latent, const IndexerQuery& w,
                 const Rotation& rotation) {
    op.q = linear(s, q_latent, w.q);
    rope(s, op.q, rotation);
    op.weights = exact_linear(s, x, w.weights);
    select_keys(s, op);
}

Indexer bind_indexer(Binder& b, StateLayout& state, const std::string& prefix, const IndexerConfig& c,
                     int64_t q_rank, int64_t hidden, Listed listed) {
    Indexer w = {
        .query = bind_indexer_query(b, prefix, c, q_rank, hidden, listed),
        .key = bind_matrix(b, prefix + "wk", {c.dim, hidden}, listed),
        .key_gain = bind_gain(b, prefix + "k_norm", c.dim),
        .key_bias = bind_vector(b, prefix + "k_norm.bias", {c.dim}, {0, 0.1f}),
        .keys = declare_paged(state, 1, c.dim, c.pool),
    };
    if (c.pool == 1) return w;
    w.pool_gate = bind_float_matrix(b, prefix + "index_kpool_compress_gate", {c.dim, hidden}, b.format);
    w.position_bias = bind_vector(b, prefix + "index_kpool_compress_ape", {c.pool, c.dim}, {0, 0.5f});
    w.open_keys = declare_ring(state, c.pool - 1, c.dim);
    w.open_gates = declare_ring(state, c.pool - 1, c.dim);
    return w;
}

void cache_index_keys(Step& s, const Tensor& x, const Indexer& w, const IndexerConfig& c,
                      const Rotation& rotation) {
    const Tensor raw_key = linear(s, x, w.key), gates = c.pool > 1 ? linear(s, x, w.pool_gate) : Tensor{};
    const Tensor key = layernorm(s, raw_key, w.key_gain, w.key_bias, c.key_eps);
    rope(s, key, rotation);
    if (c.pool == 1) return append(s, w.keys, key);
    compress(s, {.values = {key, w.open_keys},
                 .gates = {gates, w.open_gates},
                 .position_bias = w.position_bias,
                 .cache = w.keys});
}

void index_positions(Step& s, const Selection& selection, const Tensor& x, const Tensor& q_latent,
                     const Indexer& w, const IndexerConfig& c, const Rotation& rotation) {
    cache_index_keys(s, x, w, c, rotation);
    run_indexer(s, {.selection = selection, .keys = w.keys}, x, q_latent, w.query, rotation);
}

}  // namespace spillway
