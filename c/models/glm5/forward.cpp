#include "models/glm5/glm5.h"

namespace spillway::glm5 {

// Unlike attention, the indexer turns the first columns of its heads.
static void index(Step& s, const Selection& selection, const Tensor& x, const Tensor& q_latent,
                  const Indexer& w, const Config& c) {
    const Rotation rotation = {c.mla.rope.frequencies, c.indexer.dim, 0, c.indexer_interleaves};
    const Tensor key = layernorm(s, linear(s, x, w.key), w.key_gain, w.key_bias, 1e-6f);
    rope(s, key, rotation);
    append(s, w.keys, key);
    run_indexer(s, selection, x, q_latent, w.query, rotation, w.keys);
}

static Tensor feed_forward(Step& s, const Tensor& x, const Layer& w, const Config& c) {
    if (w.experts.empty()) return mlp(s, x, w.mlp, {});
    const Tensor y = run_experts(s, x, w.experts, {}, route(s, x, w.router, w.bias, c.routing));
    if (c.shared_experts) add(s, y, mlp(s, x, w.mlp, {}));
    return y;
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor h = embed(s, w.embedding);
    const Selection selection = c.indexer.top_k ? blank_selection(s, c.indexer.top_k) : Selection{};
    for (int64_t l = 0; l < c.layers; l++) {
        const Layer& layer = w.layers[l];
        begin_layer(s, l);
        {
            const Scope scope(s);
            const Tensor x = rmsnorm(s, h, layer.attention_norm, c.eps);
            const MlaLatents latents = mla_latents(s, x, layer.mla, c.mla);
            if (c.has_indexer[l]) index(s, selection, x, latents.query, layer.indexer, c);
            add(s, h, mla_attend(s, latents, layer.mla, c.mla, selection));
        }
        const Scope scope(s);
        add(s, h, feed_forward(s, rmsnorm(s, h, layer.mlp_norm, c.eps), layer, c));
    }
    return linear(s, rmsnorm(s, pick_outputs(s, h), w.output_norm, c.eps), w.head);
}

}  // namespace spillway::glm5
