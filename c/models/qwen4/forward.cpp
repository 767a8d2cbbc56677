#include <cmath>

#include "blocks/hyper_connection.h"
#include "models/qwen4/qwen4.h"

namespace spillway::qwen4 {

static StreamsRead read_residual(Step& s, const Tensor& h, const Connection& w, const Config& c) {
    const Tensor normed = rms(s, h, c.hidden, c.eps, w.norm);
    if (c.streams == 0) return {normed};
    const Tensor low = linear(s, normed, w.down),
                 inject = w.inject.rows > 0 ? linear(s, normed, w.inject) : Tensor{};
    sigmoid_gate(s, low, low);
    return {sum_streams(s, normed, c.hidden, linear(s, low, w.up)), inject};
}

static void add_ngrams(Step& s, const Tensor& streams, const Ngrams& w, const Config& c) {
    const Scope scope(s);
    const Tensor rows = look_up(s, w.table, w.key.cols), keys = linear(s, rows, w.key),
                 value = linear(s, rows, w.value);
    const Tensor gated = gate_streams(s, {{}, streams, keys, value, w.stream_norm, w.key_norm, c.eps, false});
    const Tensor normed = rms(s, gated, c.hidden, c.eps, w.conv_norm);
    add(s, streams, gated);
    add(s, streams, short_conv(s, normed, w.taps, w.history, c.ngrams.dilation));
}

static Tensor delta_net(Step& s, const Tensor& x, const DeltaNet& w, const Config& c) {
    const Tensor raw = linear(s, x, w.qkv), gate = linear(s, x, w.gate);
    const Tensor decay = linear(s, x, w.decay), beta = linear(s, x, w.beta);
    const Tensor qkv = short_conv(s, raw, w.taps, w.history);
    const int64_t key_cols = c.delta_net.key_heads * c.delta_net.dim;
    const int64_t copies = c.delta_net.deals_heads ? gate.cols / key_cols : 1;
    const auto key_heads = [&](int64_t first_col) {
        return copies == 1 ? columns(qkv, first_col, key_cols)
                           : spread(s, columns(qkv, first_col, key_cols), copies);
    };
    const DeltaRuleOp recurrence = {.q = key_heads(0),
                                    .k = key_heads(key_cols),
                                    .v = columns(qkv, 2 * key_cols, gate.cols),
                                    .decay = decay,
                                    .beta = beta,
                                    .decay_bias = w.decay_bias,
                                    .a_log = w.a_log,
                                    .state = w.state};
    const Tensor heads = rmsnorm(s, delta_rule(s, recurrence), w.norm, c.eps);
    c.delta_net.gate_is_silu ? silu_gate(s, heads, gate) : sigmoid_gate(s, heads, gate);
    return linear(s, heads, w.out);
}

// Attention and the indexer turn the same first columns of their heads.
static Rotation rotation_of(const Config& c, int64_t head_cols) {
    return {c.rope.frequencies, head_cols, 0, false};
}

// Returns the indexer's queries, which come with its key.
static Tensor cache_keys(Step& s, const Tensor& x, const Attention& w, const Config& c) {
    const IndexerConfig& i = c.indexer;
    const Tensor raw_k = linear(s, x, w.k), v = linear(s, x, w.v),
                 index = i.top_k ? linear(s, x, w.index) : Tensor{};
    const Tensor index_key = w.index_key.rows > 0 ? linear(s, x, w.index_key) : Tensor{};
    const Tensor k = rmsnorm(s, raw_k, w.k_norm, c.eps);
    rope(s, k, rotation_of(c, c.head_dim));
    append(s, w.keys, k);
    append(s, w.values, v);
    if (i.top_k == 0) return {};
    compress(s, {.values = {w.index_key.rows > 0 ? index_key : columns(index, i.heads * i.dim, i.dim),
                            w.open_pool},
                 .gain = w.index_k_norm,
                 .eps = c.eps,
                 .rotation = rotation_of(c, i.dim),
                 .cache = w.index_keys});
    return columns(index, 0, i.heads * i.dim);
}

static Tensor attention(Step& s, const Tensor& x, const Attention& w, const Config& c) {
    const Tensor queries_and_gates = linear(s, x, w.q), raw_index_q = cache_keys(s, x, w, c);
    const Tensor q = rmsnorm_heads(s, queries_and_gates, c.heads, c.head_dim, w.q_norm, c.eps);
    rope(s, q, rotation_of(c, c.head_dim));
    const Selection selection = new_selection(s, c.indexer);
    if (selection.rows) {
        const Tensor index_q = rmsnorm(s, raw_index_q, w.index_q_norm, c.eps),
                     ones = {.cols = c.indexer.heads};
        rope(s, index_q, rotation_of(c, c.indexer.dim));
        select_keys(s, {selection, index_q, ones, w.index_keys});
    }
    const Tensor heads =
        attend(s, q, w.keys, w.values, c.head_dim, 1 / std::sqrt(float(c.head_dim)), selection);
    sigmoid_gate(s, heads, queries_and_gates, c.heads);
    return linear(s, heads, w.out);
}

static void run_layer(Step& s, const Tensor& h, const Weights& w, int64_t l) {
    const Config& c = w.config;
    const auto sublayer = [&](const Connection& connection, const auto& compute) {
        const Scope scope(s);
        const StreamsRead read = read_residual(s, h, connection, c);
        const Tensor y = compute(read.x);
        c.streams > 0 ? write_streams(s, h, y, read.mix) : add(s, h, y);
    };
    const Layer& layer = w.layers[l];
    if (layer.ngrams.key.rows > 0) add_ngrams(s, h, layer.ngrams, c);
    sublayer(layer.attention_connection, [&](const Tensor& x) {
        return c.has_attention[l] ? attention(s, x, layer.attention, c) : delta_net(s, x, layer.delta_net, c);
    });
    sublayer(layer.moe_connection, [&](const Tensor& x) { return run_mixture(s, x, layer.moe); });
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor embedded = embed(s, w.embedding),
                 h = c.streams > 0 ? spread(s, embedded, c.streams) : embedded;
    for (int64_t l = 0; l < c.layers; l++) {
        begin_layer(s, l);
        run_layer(s, h, w, l);
    }
    const Tensor logits = linear(s, read_residual(s, pick_outputs(s, h), w.output, c).x, w.head);
    if (w.mtp.hidden.width == 0) return logits;
    begin_layer(s, c.layers);
    leave_for_mtp(s, c.streams > 0 ? h : read_residual(s, h, w.output, c).x, w.mtp);
    return logits;
}

static void mtp_follow(Step& s, const Weights& w, const Tensor& hidden) {
    const Config& c = w.config;
    const Layer& layer = w.layers[c.layers];
    const Tensor h = mtp_input(s, hidden, w.embedding, w.mtp, c.eps);
    cache_keys(s, read_residual(s, h, layer.attention_connection, c).x, layer.attention, c);
}

static Drafted mtp_next(Step& s, const Weights& w, const Carried& carried) {
    const Config& c = w.config;
    const Tensor h = mtp_input(s, carried.hidden, w.embedding, w.mtp, c.eps);
    run_layer(s, h, w, c.layers);
    const Tensor output = read_residual(s, h, w.mtp_output, c).x;
    assign(s, carried.hidden, c.streams > 0 ? h : output);
    return {linear(s, output, w.head)};
}

DraftHead draft_head() { return mtp_head<Weights, mtp_follow, mtp_next>(); }

}  // namespace spillway::qwen4
