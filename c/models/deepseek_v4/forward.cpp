#include <cmath>

#include "models/deepseek_v4/deepseek_v4.h"

namespace spillway::deepseek_v4 {

// Everything in a layer has the same rope: it rotates the last columns of each vector, in adjacent pairs.
static Rotation rotation_of(const Attention& w, const Config& c, int64_t cols) {
    return {(w.kind.ratio == 0 ? c.window_rope : c.compressed_rope).frequencies, cols, cols - c.rope_cols,
            true};
}

Recent window_rows(Step& s, const Tensor& x, const Attention& w, const Config& c) {
    const Tensor kv = rmsnorm(s, linear(s, x, w.kv), w.kv_norm, c.eps);
    rope(s, kv, rotation_of(w, c, c.head_dim));
    return {kv, w.window};
}

// V4 compresses the indexer's keys from x, as it does the rows. V4.1 projects each key from its compressed
// row.
static void cache_compressed(Step& s, const Tensor& x, const Attention& w, const Config& c) {
    const Rotation key_rotation = rotation_of(w, c, c.indexer.dim);
    const Tensor rows = c.is_v41 ? blank(s, c.head_dim) : Tensor{};
    run_compressor(s, x, w.compressor, rotation_of(w, c, c.head_dim), c.eps, rows);
    if (c.is_v41)
        compress(s, {.values = {linear(s, rows, w.row_to_key)},
                     .gain = w.key_norm,
                     .eps = c.eps,
                     .rotation = key_rotation,
                     .cache = w.keys,
                     .is_pooled = true});
    else if (w.kind.selects)
        run_compressor(s, x, w.index_compressor, key_rotation, c.eps);
}

// The block of the newest row is always a candidate, so it is the tail.
static void select_rows(Step& s, Residual& r, const Tensor& x, const Tensor& q_latent, const Attention& w,
                        const Config& c) {
    r.selection = new_selection(s, c.indexer);
    IndexerOp op = {.selection = r.selection, .keys = w.keys, .among = r.candidates};
    if (s.layer == c.candidates.layer)
        op.candidates = r.candidates =
            blank_selection(s, c.candidates.blocks - 1, c.candidates.block_rows, 1);
    run_indexer(s, op, x, q_latent, w.indexer, rotation_of(w, c, c.indexer.dim));
}

static Tensor attention(Step& s, Residual& r, const Tensor& x, const Attention& w, const Config& c,
                        int64_t block_rows) {
    const Tensor raw_q = linear(s, x, w.q_a);
    const Recent window = window_rows(s, x, w, c);
    const Tensor q_latent = rmsnorm(s, raw_q, w.q_norm, c.eps), q = linear(s, q_latent, w.q_b);

    if (w.kind.compresses) cache_compressed(s, x, w, c);
    if (w.kind.selects) select_rows(s, r, x, q_latent, w, c);
    const SparseAttentionOp sparse = {.q = q,
                                      .heads = c.heads,
                                      .cache = w.rows,
                                      .selection = w.keys.width > 0 ? r.selection : Selection{},
                                      .window = window,
                                      .window_rows = c.window + block_rows,
                                      .sinks = w.sinks,
                                      .scale = 1 / std::sqrt(float(c.head_dim)),
                                      .sees_span = block_rows > 0,
                                      .norms_queries = !c.is_v41,
                                      .query_eps = c.eps,
                                      .rotation = rotation_of(w, c, c.head_dim)};
    const Tensor heads = attend_sparsely(s, sparse, c.head_dim);
    return linear(s, head_linear(s, heads, {w.out_a, c.out_groups, 0, c.out_rank}), w.out_b);
}

static void add_engram(Step& s, const Tensor& streams, const Engram& w, const Config& c) {
    const Scope scope(s);
    const Tensor both = linear(s, look_up(s, w.table, w.project.cols), w.project);
    gate_streams(s, {{},
                     streams,
                     columns(both, 0, streams.cols),
                     columns(both, streams.cols, c.hidden),
                     w.stream_gain,
                     w.key_gain,
                     c.eps,
                     true});
}

Tensor read_residual(Step& s, const Residual& r, const HyperConnection& w, const Config& c) {
    if (!c.is_v41) return hyper_read(s, r.streams, w, c.hyper).x;
    return r.pre.data ? sum_streams(s, r.streams, c.hidden, r.pre) : stream(r.streams, 0, c.hidden);
}

void run_layer(Step& s, Residual& r, const Layer& w, const Config& c, int64_t block_rows) {
    const auto sublayer = [&](const HyperConnection& connection, Vector norm, const auto& compute) {
        const Scope scope(s);
        const StreamsRead read = c.is_v41 ? StreamsRead{read_residual(s, r, connection, c),
                                                        hyper_mix(s, r.streams, connection, c.hyper)}
                                          : hyper_read(s, r.streams, connection, c.hyper);
        write_streams(s, r.streams, compute(rmsnorm(s, read.x, norm, c.eps)), read.mix);
        if (c.is_v41) r.pre = columns(read.mix, 0, c.hyper.streams);
    };
    sublayer(w.attention_connection, w.attention_norm,
             [&](const Tensor& x) { return attention(s, r, x, w.attention, c, block_rows); });
    sublayer(w.moe_connection, w.moe_norm, [&](const Tensor& x) { return run_mixture(s, x, w.moe); });
}

Tensor cache_layer(Step& s, const Residual& r, const Layer& w, const Config& c) {
    const Tensor x = rmsnorm(s, read_residual(s, r, w.attention_connection, c), w.attention_norm, c.eps);
    const Recent window = window_rows(s, x, w.attention, c);
    remember(s, window);
    if (w.attention.kind.compresses) cache_compressed(s, x, w.attention, c);
    return window.x;
}

// Fills the state of the layers from `first` on without running them. The windows above `first` will be read
// only by rows whose results are not needed. They get a copy of that layer's rows, so that those reads are
// finite and repeatable.
static void skip_layers(Step& s, const Residual& r, const Weights& w, int64_t first) {
    const Scope scope(s);
    const Tensor rows = cache_layer(s, r, w.layers[first], w.config);
    for (int64_t l = first + 1; l < w.config.layers; l++) {
        begin_layer(s, l);
        remember(s, {rows, w.layers[l].attention.window});
    }
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    Residual r = {spread(s, embed(s, w.embedding), c.hyper.streams)};
    const Tensor taps =
        w.dspark.config.layers && s.skipped_layers == 0 ? blank(s, w.dspark.project.cols) : Tensor{};
    for (int64_t l = 0; l < c.layers; l++) {
        const Layer& layer = w.layers[l];
        begin_layer(s, l);
        if (layer.engram.project.rows > 0) add_engram(s, r.streams, layer.engram, c);
        if (l == c.layers - s.skipped_layers) {
            skip_layers(s, r, w, l);
            return {};
        }
        if (taps.data && c.is_v41) tap(s, taps, r.streams, w, l);
        run_layer(s, r, layer, c);
        if (taps.data && !c.is_v41) tap(s, taps, r.streams, w, l);
    }
    const Residual picked = {pick_outputs(s, r.streams), r.pre.data ? pick_outputs(s, r.pre) : Tensor{}};
    const Tensor h = read_residual(s, picked, w.output.connection, c);
    const Tensor logits = linear(s, rmsnorm(s, h, w.output.norm, c.eps), w.head);
    if (!w.draft_layers.empty()) inform_head(s, taps, r.streams, w);
    return logits;
}

}  // namespace spillway::deepseek_v4
