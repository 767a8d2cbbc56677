#include <cmath>

#include "models/deepseek_v4/deepseek_v4.h"

namespace spillway::deepseek_v4 {

static Tensor attention(Step& s, const Tensor& x, const Attention& w, const Config& c, int64_t ratio) {
    // One table turns everything in a layer: the last columns of each vector, in adjacent pairs.
    const Rope& table = ratio == 0 ? c.window_rope : c.compressed_rope;
    const auto rotation = [&](int64_t cols) {
        return Rotation{table.frequencies, cols, cols - c.rope_cols, true};
    };

    const Tensor raw_q = linear(s, x, w.q_a), raw_kv = linear(s, x, w.kv);
    const Tensor q_latent = rmsnorm(s, raw_q, w.q_norm, c.eps), kv = rmsnorm(s, raw_kv, w.kv_norm, c.eps);
    const Tensor q = rms(s, linear(s, q_latent, w.q_b), c.head_dim, c.eps);
    rope(s, q, rotation(c.head_dim));
    rope(s, kv, rotation(c.head_dim));

    Selection selection = {};
    if (ratio > 0) run_compressor(s, x, w.compressor, rotation(c.head_dim), c.eps);
    if (ratio == kIndexedRatio) {
        selection = blank_selection(s, c.indexer.top_k);
        run_compressor(s, x, w.index_compressor, rotation(c.indexer.dim), c.eps);
        run_indexer(s, selection, x, q_latent, w.indexer, rotation(c.indexer.dim), w.index_compressor.cache);
    }
    const SparseAttentionOp sparse = {.q = q,
                                      .heads = c.heads,
                                      .cache = w.compressor.cache,
                                      .selection = selection,
                                      .window = {kv, w.window},
                                      .window_rows = c.window,
                                      .sinks = w.sinks,
                                      .scale = 1 / std::sqrt(float(c.head_dim))};
    const Tensor heads = attend_sparsely(s, sparse, c.head_dim);
    unrope(s, heads, rotation(c.head_dim));  // the values were turned, being the keys
    return linear(s, head_linear(s, heads, {w.out_a, c.out_groups, 0, c.out_rank}), w.out_b);
}

static Tensor moe(Step& s, const Tensor& x, const Moe& w, const Config& c) {
    const Choice choice = route(s, x, w.router, w.bias, c.routing, w.experts_of_token);
    const Tensor y = run_experts(s, x, w.experts, c.activation, choice);
    if (c.shared_experts) add(s, y, mlp(s, x, w.shared, c.activation));
    return y;
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor embedded = embed(s, w.embedding), streams = blank(s, c.hyper.streams * c.hidden);
    for (int64_t j = 0; j < c.hyper.streams; j++)
        assign(s, columns(streams, j * c.hidden, c.hidden), embedded);

    const auto sublayer = [&](const HyperConnection& connection, Vector norm, const auto& compute) {
        const Scope scope(s);
        const StreamsRead read = hyper_read(s, streams, connection, c.hyper);
        write_streams(s, streams, compute(rmsnorm(s, read.x, norm, c.eps)), read.mix);
    };
    for (int64_t l = 0; l < c.layers; l++) {
        const Layer& layer = w.layers[l];
        begin_layer(s, l);
        sublayer(layer.attention_connection, layer.attention_norm,
                 [&](const Tensor& x) { return attention(s, x, layer.attention, c, c.ratios[l]); });
        sublayer(layer.moe_connection, layer.moe_norm,
                 [&](const Tensor& x) { return moe(s, x, layer.moe, c); });
    }
    const Tensor h = hyper_read(s, pick_outputs(s, streams), w.head_connection, c.hyper).x;
    return linear(s, rmsnorm(s, h, w.output_norm, c.eps), w.head);
}

}  // namespace spillway::deepseek_v4
