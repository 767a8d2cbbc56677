#include "plan/recording.h"

namespace spillway {

static Tensor as_result(Program& program, const Tensor& t) {
    if (t.data) program.buffers[buffer_of(t.data)].is_result = true;
    return t;
}

static void record_forward(const Network& network, const BatchShape& batch, Step& s, Recording& r) {
    const void* weights = network.weights.get();
    if (batch.follows) {
        begin_layer(s, network.layers);
        return network.head.follow(s, weights, pick_outputs(s, s.for_head));
    }
    s.skipped_layers = std::max<int64_t>(network.layers - batch.depth, 0);
    begin_layer(s, 0);
    const Tensor logits = as_result(r.program, network.forward(s, weights));
    if (r.logits.data)
        r.logits.rows += logits.rows;
    else
        r.logits = logits;
}

// `next` reads what `begin` has left, so `begin` is recorded for it too, and its ops are dropped.
static void record_drafts(const Network& network, PassKind kind, const BatchShape& batch, Step& s,
                          Recording& r) {
    const DraftHead& head = network.head;
    const void* weights = network.weights.get();
    s.rows = batch.spans * std::max<int64_t>(1, head.block_rows);
    begin_layer(s, network.layers);
    const Carried carried = head.begin(s, weights);
    for (const Tensor& t : {carried.hidden, carried.logits}) as_result(r.program, t);
    if (kind == PassKind::begin_drafts) return;
    r.program.ops.clear();
    r.program.layer_of_op.clear();
    for (Buffer& buffer : r.program.buffers) buffer.scope_end = INT64_MAX;
    r.carried = {carried.hidden, carried.logits};
    s.rows = batch.rows;
    begin_layer(s, network.layers);
    const Drafted drafted = head.next(s, weights, carried);
    r.logits = as_result(r.program, drafted.logits);
    r.confidence = as_result(r.program, drafted.confidence);
}

Recording record_pass(const Network& network, const PassShape& shape, bool exact,
                      std::span<const Router> early_routers) {
    Recording r;
    Step s = {r.program, exact, network.vocab, shape.guesses ? early_routers : std::span<const Router>()};
    for (const BatchShape& batch : shape.batches) {
        const size_t first_op = r.program.ops.size();
        s.rows = batch.rows;
        s.output_rows = batch.output_rows;
        if (shape.kind == PassKind::forward)
            record_forward(network, batch, s, r);
        else
            record_drafts(network, shape.kind, batch, s, r);
        r.sections.push_back({first_op, r.program.ops.size()});
        if (r.sections.size() == 1) r.program.ops.reserve(r.program.ops.size() * shape.batches.size());
    }
    return r;
}

std::vector<PassShape> token_passes(const Network& network, int64_t sequences) {
    const DraftHead& head = network.head;
    const BatchShape one_each = {sequences, sequences, sequences};
    std::vector<PassShape> passes = {{.batches = {one_each}}};
    if (head.follow) passes[0].batches.push_back({sequences, sequences, sequences, 0, true});
    if (head.max_drafts == 0) return passes;
    passes.push_back({.kind = PassKind::begin_drafts,
                      .batches = {{sequences * std::max<int64_t>(1, head.block_rows), sequences, 0}}});
    passes.push_back({.kind = PassKind::next_drafts, .batches = {one_each}});
    return passes;
}

}  // namespace spillway
