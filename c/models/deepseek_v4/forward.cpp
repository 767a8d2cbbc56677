#include <cmath>

#include "models/deepseek_v4/deepseek_v4.h"

namespace spillway::deepseek_v4 {

// One table turns everything in a layer: the last columns of each vector, in adjacent pairs.
static Rotation rotation_of(const Config& c, int64_t ratio, int64_t cols) {
    return {(ratio == 0 ? c.window_rope : c.compressed_rope).frequencies, cols, cols - c.rope_cols, true};
}

static Recent window_rows(Step& s, const Tensor& x, const Attention& w, const Config& c, int64_t ratio) {
    const Tensor kv = rmsnorm(s, linear(s, x, w.kv), w.kv_norm, c.eps);
    rope(s, kv, rotation_of(c, ratio, c.head_dim));
    return {kv, w.window};
}

// The rows of a DSpark block see all `block_rows` of one another.
static Tensor attention(Step& s, const Tensor& x, const Attention& w, const Config& c, int64_t ratio,
                        int64_t block_rows) {
    const auto rotation = [&](int64_t cols) { return rotation_of(c, ratio, cols); };
    const Tensor raw_q = linear(s, x, w.q_a);
    const Recent window = window_rows(s, x, w, c, ratio);
    const Tensor q_latent = rmsnorm(s, raw_q, w.q_norm, c.eps);
    const Tensor q = rms(s, linear(s, q_latent, w.q_b), c.head_dim, c.eps);
    rope(s, q, rotation(c.head_dim));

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
                                      .window = window,
                                      .window_rows = c.window + block_rows,
                                      .sinks = w.sinks,
                                      .scale = 1 / std::sqrt(float(c.head_dim)),
                                      .sees_span = block_rows > 0};
    const Tensor heads = attend_sparsely(s, sparse, c.head_dim);
    unrope(s, heads, rotation(c.head_dim));  // the values were turned, being the keys
    return linear(s, head_linear(s, heads, {w.out_a, c.out_groups, 0, c.out_rank}), w.out_b);
}

static Tensor moe(Step& s, const Tensor& x, const Moe& w, const Config& c) {
    const Choice choice = route(s, x, w.router, w.bias, c.routing, w.experts_of_token);
    const Ticket routed = dispatch_experts(s, x, w.experts, c.activation, choice);
    const Tensor shared = c.shared_experts ? mlp(s, x, w.shared, c.activation) : Tensor{};
    const Tensor y = combine_experts(s, routed);
    if (c.shared_experts) add(s, y, shared);
    return y;
}

static Tensor stream(const Tensor& streams, int64_t j, const Config& c) {
    return columns(streams, j * c.hidden, c.hidden);
}

static Tensor spread(Step& s, const Tensor& x, const Config& c) {
    const Tensor streams = blank(s, c.hyper.streams * c.hidden);
    for (int64_t j = 0; j < c.hyper.streams; j++) assign(s, stream(streams, j, c), x);
    return streams;
}

static void run_layer(Step& s, const Tensor& streams, const Layer& w, const Config& c, int64_t ratio,
                      int64_t block_rows = 0) {
    const auto sublayer = [&](const HyperConnection& connection, Vector norm, const auto& compute) {
        const Scope scope(s);
        const StreamsRead read = hyper_read(s, streams, connection, c.hyper);
        write_streams(s, streams, compute(rmsnorm(s, read.x, norm, c.eps)), read.mix);
    };
    sublayer(w.attention_connection, w.attention_norm,
             [&](const Tensor& x) { return attention(s, x, w.attention, c, ratio, block_rows); });
    sublayer(w.moe_connection, w.moe_norm, [&](const Tensor& x) { return moe(s, x, w.moe, c); });
}

// DSpark reads the mean of the streams after each of its target layers.
static void tap(Step& s, const Tensor& taps, const Tensor& streams, const Weights& w, int64_t l) {
    const Config& c = w.config;
    const std::vector<int64_t>& targets = w.dspark.config.targets;
    for (int64_t i = 0; i < std::ssize(targets); i++)
        for (int64_t j = 0; j < c.hyper.streams && targets[i] == l; j++)
            (j == 0 ? assign : add)(s, stream(taps, i, c), stream(streams, j, c), 1 / float(c.hyper.streams));
}

static void inform_head(Step& s, const Tensor& taps, const Tensor& streams, const Weights& w) {
    const Config& c = w.config;
    begin_layer(s, c.layers);
    if (w.mtp.hidden.width > 0) {
        s.for_head = previous(s, {streams, w.mtp.hidden});
        return remember(s, {streams, w.mtp.hidden});
    }
    const Tensor context = rmsnorm(s, linear(s, taps, w.dspark.project), w.dspark.norm, c.eps);
    for (const Layer& layer : w.draft_layers) remember(s, window_rows(s, context, layer.attention, c, 0));
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor streams = spread(s, embed(s, w.embedding), c);
    const Tensor taps = w.dspark.config.layers ? blank(s, w.dspark.project.cols) : Tensor{};
    for (int64_t l = 0; l < c.layers; l++) {
        begin_layer(s, l);
        run_layer(s, streams, w.layers[l], c, c.ratios[l]);
        tap(s, taps, streams, w, l);
    }
    const Tensor h = hyper_read(s, pick_outputs(s, streams), w.output.connection, c.hyper).x;
    const Tensor logits = linear(s, rmsnorm(s, h, w.output.norm, c.eps), w.head);
    if (!w.draft_layers.empty()) inform_head(s, taps, streams, w);
    return logits;
}

static Carried draft_output(Step& s, const Tensor& streams, const Weights& w) {
    const Tensor h = hyper_read(s, streams, w.draft_output.connection, w.config.hyper).x;
    return {h, linear(s, rmsnorm(s, h, w.draft_output.norm, w.config.eps), w.head)};
}

static Tensor mtp_input(Step& s, const Weights& w, const Tensor& hidden) {
    const Config& c = w.config;
    const Tensor token = rmsnorm(s, embed(s, w.embedding), w.mtp.token_norm, c.eps);
    const Tensor streams = spread(s, linear(s, token, w.mtp.token_project), c);
    const Tensor normed = rmsnorm(s, hidden, w.mtp.hidden_norm, c.eps);
    for (int64_t j = 0; j < c.hyper.streams; j++)
        add(s, stream(streams, j, c), linear(s, stream(normed, j, c), w.mtp.hidden_project));
    return streams;
}

// What the layer's window holds depends on its input alone, so neither attention nor experts run.
static void mtp_follow(Step& s, const Weights& w, const Tensor& hidden) {
    const Config& c = w.config;
    const Layer& layer = w.draft_layers[0];
    const Tensor x = hyper_read(s, mtp_input(s, w, hidden), layer.attention_connection, c.hyper).x;
    remember(s, window_rows(s, rmsnorm(s, x, layer.attention_norm, c.eps), layer.attention, c, 0));
}

static Carried mtp_begin(Step& s, const Weights& w) {
    return {previous(s, {blank(s, w.mtp.hidden.width), w.mtp.hidden})};
}

static Drafted mtp_next(Step& s, const Weights& w, const Carried& carried) {
    const Tensor streams = mtp_input(s, w, carried.hidden);
    run_layer(s, streams, w.draft_layers[0], w.config, 0);
    assign(s, carried.hidden, streams);
    return {draft_output(s, streams, w).logits};
}

DraftHead mtp_head() {
    return {.max_drafts = kMaxMtpDrafts,
            .follow = kOfWeights<Weights, mtp_follow>,
            .begin = kOfWeights<Weights, mtp_begin>,
            .next = kOfWeights<Weights, mtp_next>};
}

static Carried dspark_begin(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor streams = spread(s, embed(s, w.embedding), c);
    for (int64_t l = 0; l < w.dspark.config.layers; l++) {
        begin_layer(s, c.layers + l);
        run_layer(s, streams, w.draft_layers[l], c, 0, w.dspark.config.block_rows);
    }
    return draft_output(s, streams, w);
}

static Drafted dspark_next(Step& s, const Weights& w, const Carried& block) {
    const Dspark& d = w.dspark;
    const Tensor markov = embed(s, d.markov_in), logits = linear(s, markov, d.markov_out);
    add(s, logits, pick_outputs(s, block.logits));
    const Tensor both = blank(s, d.confidence.cols);
    assign(s, columns(both, 0, block.hidden.cols), pick_outputs(s, block.hidden));
    assign(s, columns(both, block.hidden.cols, markov.cols), markov);
    return {logits, exact_linear(s, both, d.confidence)};
}

DraftHead dspark_head(const DsparkConfig& c) {
    return {.max_drafts = c.block_rows,
            .block_rows = c.block_rows,
            .layers = c.layers,
            .filler = c.noise_token,
            .begin = kOfWeights<Weights, dspark_begin>,
            .next = kOfWeights<Weights, dspark_next>};
}

}  // namespace spillway::deepseek_v4
