#include "models/kimi_k3/kimi_k3.h"

namespace spillway::kimi_k3 {

// The residual stream is the embedding and the finished blocks of layers, side by side in `bank`, and the
// sum p of the open block. A sublayer reads a softmax-weighted mix of them all, and adds to p.
static Tensor read_stream(Step& s, const Tensor& bank, const Tensor& p, const ResidualMix& mix, Vector norm,
                          float eps) {
    return rmsnorm(s, bank.cols == 0 ? p : mix_residuals(s, bank, p, mix.norm, mix.query, eps), norm, eps);
}

static Tensor latent_attention(Step& s, const Tensor& x, const Layer& w, const Config& c) {
    const MlaLatents latents = mla_latents(s, x, w.mla, c.mla);
    const Selection selection = new_selection(s, c.indexer);
    if (selection.rows) index_positions(s, selection, x, latents.query, w.indexer, c.indexer);
    return mla_attend(s, latents, w.mla, c.mla, selection);
}

// The router and the shared experts read x; the routed experts work in the latent space.
static Tensor moe(Step& s, const Tensor& x, const Moe& w, const Config& c) {
    const Choice choice = route(s, x, w.router, w.bias, c.routing);
    const Tensor latent = c.latent ? linear(s, x, w.to_latent) : x;
    const Ticket routed = dispatch_experts(s, latent, w.experts, c.activation, choice);
    const Tensor shared = c.shared_experts ? mlp(s, x, w.shared, c.activation) : Tensor{};
    Tensor y = combine_experts(s, routed);
    if (c.latent_norm) y = rmsnorm(s, y, w.latent_norm, c.eps);
    if (c.latent) y = linear(s, y, w.from_latent);
    if (c.shared_experts) add(s, y, shared);
    return y;
}

Tensor forward(Step& s, const Weights& w) {
    const Config& c = w.config;
    const Tensor p = embed(s, w.embedding);
    const int64_t blocks = c.block_layers ? ceil_div(c.layers, c.block_layers) : 0;
    Tensor bank = columns(blank(s, blocks * c.hidden), 0, 0);

    for (int64_t l = 0; l < c.layers; l++) {
        const Layer& layer = w.layers[l];
        begin_layer(s, l);
        {
            const Scope scope(s);
            const Tensor x = read_stream(s, bank, p, layer.attention_mix, layer.attention_norm, c.eps);
            const Tensor attended =
                c.uses_kda[l] ? kda(s, x, layer.kda, c.kda) : latent_attention(s, x, layer, c);
            if (c.block_layers && l % c.block_layers == 0) {  // p joins the bank, and a new block opens
                assign(s, columns(bank, bank.cols, c.hidden), p);
                bank.cols += c.hidden;
                assign(s, p, attended);
            } else {
                add(s, p, attended);
            }
        }
        const Scope scope(s);
        const Tensor x = read_stream(s, bank, p, layer.mlp_mix, layer.mlp_norm, c.eps);
        add(s, p, l < c.dense_layers ? mlp(s, x, layer.dense, c.activation) : moe(s, x, layer.moe, c));
    }
    return linear(s, pick_outputs(s, read_stream(s, bank, p, w.output_mix, w.output_norm, c.eps)), w.head);
}

}  // namespace spillway::kimi_k3
