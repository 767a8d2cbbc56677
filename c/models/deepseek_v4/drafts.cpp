// The passes of the two kinds of draft head: MTP and DSpark.
#include "models/deepseek_v4/deepseek_v4.h"

namespace spillway::deepseek_v4 {

void tap(Step& s, const Tensor& taps, const Tensor& streams, const Weights& w, int64_t l) {
    const int64_t width = w.config.hidden;
    const std::vector<int64_t>& targets = w.dspark.config.targets;
    const Scope scope(s);
    for (int64_t i = 0; i < std::ssize(targets); i++)
        if (targets[i] == l) assign(s, stream(taps, i, width), sum_streams(s, streams, width));
}

void inform_head(Step& s, const Tensor& taps, const Tensor& streams, const Weights& w) {
    const Config& c = w.config;
    begin_layer(s, c.layers);
    if (w.mtp.hidden.width > 0) return leave_for_mtp(s, streams, w.mtp);
    const Tensor context = rmsnorm(s, linear(s, taps, w.dspark.project), w.dspark.norm, c.eps);
    for (const Layer& layer : w.draft_layers) remember(s, window_rows(s, context, layer.attention, c));
}

static Carried draft_output(Step& s, const Residual& r, const Weights& w) {
    const Tensor h = read_residual(s, r, w.draft_output.connection, w.config);
    return {h, linear(s, rmsnorm(s, h, w.draft_output.norm, w.config.eps), w.head)};
}

static void mtp_follow(Step& s, const Weights& w, const Tensor& hidden) {
    cache_layer(s, {mtp_input(s, hidden, w.embedding, w.mtp, w.config.eps)}, w.draft_layers[0], w.config);
}

static Drafted mtp_next(Step& s, const Weights& w, const Carried& carried) {
    Residual r = {mtp_input(s, carried.hidden, w.embedding, w.mtp, w.config.eps)};
    run_layer(s, r, w.draft_layers[0], w.config);
    assign(s, carried.hidden, r.streams);
    return {draft_output(s, r, w).logits};
}

static Carried dspark_begin(Step& s, const Weights& w) {
    const Config& c = w.config;
    Residual r = {spread(s, embed(s, w.embedding), c.hyper.streams)};
    for (int64_t l = 0; l < w.dspark.config.layers; l++) {
        begin_layer(s, c.layers + l);
        run_layer(s, r, w.draft_layers[l], c, w.dspark.config.block_rows);
    }
    return draft_output(s, r, w);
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

DraftHead draft_head(const Weights& w) {
    if (w.mtp.hidden.width > 0) return mtp_head<Weights, mtp_follow, mtp_next>();
    const DsparkConfig& c = w.dspark.config;
    return {.max_drafts = c.block_rows,
            .block_rows = c.block_rows,
            .layers = c.layers,
            .filler = c.noise_token,
            .begin = kOfWeights<Weights, dspark_begin>,
            .next = kOfWeights<Weights, dspark_next>};
}

}  // namespace spillway::deepseek_v4
