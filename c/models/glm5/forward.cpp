#include "models/glm5/glm5.h"

namespace spillway::glm5 {

// Unlike attention, GLM's indexer rotates the first columns of its heads. Hy4's rotates the last.
static Rotation index_rotation(const Config& c) {
    const int64_t first_col = c.variant == Variant::hy4 ? c.indexer.dim - c.mla.shared_dim : 0;
    return {c.mla.rope.frequencies, c.indexer.dim, first_col, c.indexer_interleaves};
}

static bool has_streams(const Sublayer& w) { return w.connection.project.rows > 0; }

static StreamsRead read_residual(Step& s, const Tensor& h, const Sublayer& w, const Config& c) {
    const StreamsRead read = has_streams(w) ? hyper_read(s, h, w.connection, c.hyper) : StreamsRead{h};
    return {rmsnorm(s, read.x, w.norm, c.eps), read.mix};
}

static Tensor attention(Step& s, const Tensor& x, const Selection& selection, const Weights& w, int64_t l) {
    const Config& c = w.config;
    const Layer& layer = w.layers[l];
    if (c.uses_kda[l]) return kda(s, x, layer.kda, c.kda);
    const MlaLatents latents = mla_latents(s, x, layer.mla, c.mla);
    if (c.has_indexer[l])
        index_positions(s, selection, x, latents.query, layer.indexer, c.indexer, index_rotation(c));
    return mla_attend(s, latents, layer.mla, c.mla, selection);
}

static void run_layer(Step& s, const Tensor& h, const Selection& selection, const Weights& w, int64_t l) {
    const auto sublayer = [&](const Sublayer& own, const auto& compute) {
        const Scope scope(s);
        const StreamsRead read = read_residual(s, h, own, w.config);
        const Tensor y = compute(read.x);
        has_streams(own) ? write_streams(s, h, y, read.mix) : add(s, h, y);
    };
    const Layer& layer = w.layers[l];
    sublayer(layer.attention, [&](const Tensor& x) { return attention(s, x, selection, w, l); });
    sublayer(layer.feed_forward, [&](const Tensor& x) { return run_mixture(s, x, layer.mixture); });
}

static Tensor normed_output(Step& s, const Tensor& h, const Weights& w) {
    const Config& c = w.config;
    const bool takes_mean = c.hyper.streams > 0 && !has_streams(w.output);
    return read_residual(s, takes_mean ? sum_streams(s, h, c.hidden) : h, w.output, c).x;
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor embedded = embed(s, w.embedding);
    const Tensor h = c.hyper.streams > 0 ? spread(s, embedded, c.hyper.streams) : embedded;
    const Selection selection = new_selection(s, c.indexer);
    for (int64_t l = 0; l < c.layers; l++) {
        begin_layer(s, l);
        run_layer(s, h, selection, w, l);
    }
    if (w.mtp.hidden.width == 0) return linear(s, normed_output(s, pick_outputs(s, h), w), w.head);
    const Tensor hidden = normed_output(s, h, w), logits = linear(s, pick_outputs(s, hidden), w.head);
    begin_layer(s, c.layers);
    leave_for_mtp(s, hidden, w.mtp);
    return logits;
}

static void mtp_follow(Step& s, const Weights& w, const Tensor& hidden) {
    const Config& c = w.config;
    const Layer& layer = w.layers[c.layers];
    const Tensor x = read_residual(s, mtp_input(s, hidden, w.embedding, w.mtp, c.eps), layer.attention, c).x;
    mla_cache(s, x, layer.mla, c.mla);
    if (c.has_indexer[c.layers]) cache_index_keys(s, x, layer.indexer, c.indexer, index_rotation(c));
}

static Drafted mtp_next(Step& s, const Weights& w, const Carried& carried) {
    const Config& c = w.config;
    const Tensor h = mtp_input(s, carried.hidden, w.embedding, w.mtp, c.eps);
    run_layer(s, h, new_selection(s, c.indexer), w, c.layers);
    assign(s, carried.hidden, rmsnorm(s, h, w.mtp_output_norm, c.eps));
    return {linear(s, carried.hidden, w.head)};
}

DraftHead draft_head() { return mtp_head<Weights, mtp_follow, mtp_next>(); }

}  // namespace spillway::glm5
