#include "models/llama/llama.h"

namespace spillway::llama {

static Tensor attention(Step& s, const Tensor& x, const Layer& w, const Config& c) {
    Tensor q = linear(s, x, w.q), k = linear(s, x, w.k);
    const Tensor v = linear(s, x, w.v);
    if (c.qk_norm) {
        q = rmsnorm(s, q, w.q_norm, c.eps);
        k = rmsnorm(s, k, w.k_norm, c.eps);
    }
    for (const Tensor& t : {q, k}) rope(s, t, {c.rope.frequencies, c.head_dim, 0, c.rope_interleaves});
    append(s, w.keys, k);
    append(s, w.values, v);
    return linear(s, attend(s, q, w.keys, w.values, c.head_dim, c.attention_scale), w.out);
}

static Tensor feed_forward(Step& s, const Tensor& x, const Layer& w, const Config& c) {
    if (!c.experts) return mlp(s, x, w.experts[0], {});
    return combine_experts(s, dispatch_experts(s, x, w.experts, {}, route(s, x, w.router, {}, c.routing)));
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor h = embed(s, w.embedding, c.embedding_scale);
    for (int64_t l = 0; l < c.layers; l++) {
        const Layer& layer = w.layers[l];
        const Scope scope(s);
        begin_layer(s, l);
        add(s, h, attention(s, rmsnorm(s, h, layer.attention_norm, c.eps), layer, c), c.residual_scale);
        add(s, h, feed_forward(s, rmsnorm(s, h, layer.mlp_norm, c.eps), layer, c), c.residual_scale);
    }
    const Tensor logits = linear(s, rmsnorm(s, pick_outputs(s, h), w.output_norm, c.eps), w.head);
    if (c.logit_scale != 1) assign(s, logits, logits, c.logit_scale);
    return logits;
}

}  // namespace spillway::llama
