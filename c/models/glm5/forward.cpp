#include "models/glm5/glm5.h"

namespace spillway::glm5 {

// Unlike attention, the indexer turns the first columns of its heads.
static Rotation index_rotation(const Config& c) {
    return {c.mla.rope.frequencies, c.indexer.dim, 0, c.indexer_interleaves};
}

static void cache_index_keys(Step& s, const Tensor& x, const Indexer& w, const Config& c) {
    const Tensor key = layernorm(s, linear(s, x, w.key), w.key_gain, w.key_bias, 1e-6f);
    rope(s, key, index_rotation(c));
    append(s, w.keys, key);
}

static Tensor feed_forward(Step& s, const Tensor& x, const Layer& w, const Config& c) {
    if (w.experts.empty()) return mlp(s, x, w.mlp, {});
    const Ticket routed = dispatch_experts(s, x, w.experts, {}, route(s, x, w.router, w.bias, c.routing));
    const Tensor shared = c.shared_experts ? mlp(s, x, w.mlp, {}) : Tensor{};
    const Tensor y = combine_experts(s, routed);
    if (c.shared_experts) add(s, y, shared);
    return y;
}

static Selection new_selection(Step& s, const Config& c) {
    return c.indexer.top_k ? blank_selection(s, c.indexer.top_k) : Selection{};
}

static void run_layer(Step& s, const Tensor& h, const Selection& selection, const Layer& w, const Config& c,
                      int64_t l) {
    {
        const Scope scope(s);
        const Tensor x = rmsnorm(s, h, w.attention_norm, c.eps);
        const MlaLatents latents = mla_latents(s, x, w.mla, c.mla);
        if (c.has_indexer[l]) {
            cache_index_keys(s, x, w.indexer, c);
            run_indexer(s, selection, x, latents.query, w.indexer.query, index_rotation(c), w.indexer.keys);
        }
        add(s, h, mla_attend(s, latents, w.mla, c.mla, selection));
    }
    const Scope scope(s);
    add(s, h, feed_forward(s, rmsnorm(s, h, w.mlp_norm, c.eps), w, c));
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor h = embed(s, w.embedding);
    const Selection selection = new_selection(s, c);
    for (int64_t l = 0; l < c.layers; l++) {
        begin_layer(s, l);
        run_layer(s, h, selection, w.layers[l], c, l);
    }
    const Tensor logits = linear(s, rmsnorm(s, pick_outputs(s, h), w.output_norm, c.eps), w.head);
    if (w.mtp.hidden.width > 0) {
        begin_layer(s, c.layers);
        const Recent hidden = {rmsnorm(s, h, w.output_norm, c.eps), w.mtp.hidden};
        s.for_head = previous(s, hidden);
        remember(s, hidden);
    }
    return logits;
}

static Tensor mtp_input(Step& s, const Weights& w, const Tensor& hidden) {
    const Config& c = w.config;
    const Tensor embedded = embed(s, w.embedding), both = blank(s, 2 * c.hidden);
    assign(s, columns(both, 0, c.hidden), rmsnorm(s, embedded, w.mtp.token_norm, c.eps));
    assign(s, columns(both, c.hidden, c.hidden), rmsnorm(s, hidden, w.mtp.hidden_norm, c.eps));
    return linear(s, both, w.mtp.project);
}

// What the layer caches depends on its input alone, so neither attention nor experts run.
static void mtp_follow(Step& s, const Weights& w, const Tensor& hidden) {
    const Config& c = w.config;
    const Layer& layer = w.mtp.layer;
    const Tensor x = rmsnorm(s, mtp_input(s, w, hidden), layer.attention_norm, c.eps);
    mla_latents(s, x, layer.mla, c.mla);
    if (c.has_indexer[c.layers]) cache_index_keys(s, x, layer.indexer, c);
}

static Carried mtp_begin(Step& s, const Weights& w) {
    return {previous(s, {blank(s, w.mtp.hidden.width), w.mtp.hidden})};
}

static Drafted mtp_next(Step& s, const Weights& w, const Carried& carried) {
    const Config& c = w.config;
    const Tensor h = mtp_input(s, w, carried.hidden);
    run_layer(s, h, new_selection(s, c), w.mtp.layer, c, c.layers);
    assign(s, carried.hidden, rmsnorm(s, h, w.mtp.output_norm, c.eps));
    return {linear(s, carried.hidden, w.head)};
}

DraftHead mtp_head() {
    return {.max_drafts = kMaxMtpDrafts,
            .follow = kOfWeights<Weights, mtp_follow>,
            .begin = kOfWeights<Weights, mtp_begin>,
            .next = kOfWeights<Weights, mtp_next>};
}

}  // namespace spillway::glm5
