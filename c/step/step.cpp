#include "step/step.h"

namespace spillway {

static bool running(const Step& s) { return s.batch && s.status.ok(); }

void flush(Step& s) {
    if (running(s)) s.home->table->run(s.home->self(), s.ops, *s.batch);
    s.ops.clear();
}

void begin_layer(Step& s, int64_t layer) {
    s.layer = layer;
    if (layer > 0)
        s.survey.layer_bytes =
            0;  // the embedding counts with the first layer, as the head does with the last
    if (running(s) && s.between_layers) s.status = s.between_layers(s.context, layer);
}

static void survey_weights(Step& s, int64_t Survey::*kind, int64_t bytes) {
    if (s.batch) return;
    s.survey.*kind += bytes;
    s.survey.largest_layer_bytes = std::max(s.survey.largest_layer_bytes, s.survey.layer_bytes += bytes);
}

template <class SomeOp>
static Tensor record(Step& s, const SomeOp& op) {
    s.ops.emplace_back(op);
    return op.y;
}

static Tensor result(Step& s, const Tensor& x, int64_t cols) { return take_tensor(s.arena, x.rows, cols); }

Tensor blank(Step& s, int64_t cols) { return take_tensor(s.arena, s.rows, cols); }

Tensor embed(Step& s, const Weight& table, float scale) {
    constexpr int64_t kFaultBytes = 2 << 20;  // the most that touching one row can map
    s.survey.layer_bytes = std::min(weight_bytes(table), s.rows * kFaultBytes);
    return record(s, EmbedOp{blank(s, table.cols), table, scale});
}

Tensor pick_outputs(Step& s, const Tensor& x) {
    return record(s, PickOutputsOp{take_tensor(s.arena, s.output_rows, x.cols), x});
}

void assign(Step& s, const Tensor& y, const Tensor& x, float scale) {
    record(s, ScaleOp{y, x, scale, false});
}

void add(Step& s, const Tensor& y, const Tensor& x, float scale) { record(s, ScaleOp{y, x, scale, true}); }

void sigmoid_gate(Step& s, const Tensor& y, const Tensor& gate) { record(s, GateOp{y, gate}); }

Tensor rmsnorm(Step& s, const Tensor& x, Vector gain, float eps) {
    return record(s, RmsNormOp{result(s, x, x.cols), x, std::ssize(gain), gain, eps});
}

Tensor rms(Step& s, const Tensor& x, int64_t width, float eps) {
    return record(s, RmsNormOp{result(s, x, x.cols), x, width, {}, eps});
}

Tensor layernorm(Step& s, const Tensor& x, Vector gain, Vector bias, float eps) {
    return record(s, LayerNormOp{result(s, x, x.cols), x, gain, bias, eps});
}

Tensor read_streams(Step& s, ReadStreamsOp op, int64_t width) {
    op.y = result(s, op.streams, width);
    return record(s, op);
}

void write_streams(Step& s, const Tensor& streams, const Tensor& x, const Tensor& mix) {
    s.ops.emplace_back(WriteStreamsOp{streams, x, mix});
}

Tensor mix_residuals(Step& s, const Tensor& bank, const Tensor& x, Vector gain, Vector query, float eps) {
    return record(s, MixResidualsOp{result(s, x, x.cols), bank, x, gain, query, eps});
}

static Tensor matmul(Step& s, const Tensor& x, const Weight& w, bool exact) {
    assert(x.cols == w.cols);
    survey_weights(s, &Survey::trunk_bytes, weight_bytes(w));
    auto* op = s.ops.empty() ? nullptr : std::get_if<MatmulOp>(&s.ops.back());
    if (!op || op->x.data != x.data || op->x.cols != x.cols || op->exact != exact ||
        op->w[0].format != w.format || op->matrices == MatmulOp::kMaxMatrices)
        op = &std::get<MatmulOp>(
            s.ops.emplace_back(MatmulOp{.x = x, .y = {}, .w = {}, .matrices = 0, .exact = exact}));
    op->w[op->matrices] = w;
    return op->y[op->matrices++] = result(s, x, w.rows);
}

Tensor linear(Step& s, const Tensor& x, const Weight& w) { return matmul(s, x, w, s.chain->exact); }

Tensor exact_linear(Step& s, const Tensor& x, const Weight& w) { return matmul(s, x, w, true); }

static Tensor head_matmul(Step& s, const Tensor& x, const HeadMatrices& m, int64_t head_cols,
                          bool transposed) {
    survey_weights(s, &Survey::trunk_bytes, weight_bytes(m.w) * m.heads * m.rows / m.w.rows);
    const Tensor y = result(s, x, m.heads * head_cols);
    return record(s, HeadMatmulOp{y, x, m.w, m.heads, m.first_row, m.rows, transposed, s.chain->exact});
}

Tensor head_linear(Step& s, const Tensor& x, const HeadMatrices& m) {
    return head_matmul(s, x, m, m.rows, false);
}

Tensor head_linear_transposed(Step& s, const Tensor& x, const HeadMatrices& m, int64_t tail_cols) {
    const Tensor y = head_matmul(s, x, m, m.w.cols + tail_cols, true);
    return tail_cols == 0 ? y : record(s, CopyHeadTailsOp{y, x, m.heads, tail_cols});
}

void rope(Step& s, const Tensor& x, const Rotation& rotation) {
    s.ops.emplace_back(RopeOp{x, rotation, false});
}

void unrope(Step& s, const Tensor& x, const Rotation& rotation) {
    s.ops.emplace_back(RopeOp{x, rotation, true});
}

void append(Step& s, const Paged& cache, const Tensor& x) { s.ops.emplace_back(AppendOp{x, cache}); }

Tensor attend(Step& s, const Tensor& q, const Paged& keys, const Paged& values, int64_t value_width,
              float scale) {
    return record(s, AttentionOp{result(s, q, q.cols / keys.width * value_width), q, keys, values, scale});
}

Selection blank_selection(Step& s, int64_t top_k) { return {take<int32_t>(s.arena, s.rows * top_k), top_k}; }

void select_keys(Step& s, const Selection& selection, const Tensor& q, const Tensor& weights,
                 const Paged& keys) {
    s.survey.indexer_keys = keys;
    s.ops.emplace_back(IndexerOp{selection, q, weights, keys});
}

static void remember(Step& s, const Recent& recent) {
    if (recent.ring.rows > 0) s.ops.emplace_back(RememberOp{recent});
}

void compress(Step& s, const CompressOp& op) {
    s.ops.emplace_back(op);
    remember(s, op.values);
    remember(s, op.gates);
}

Tensor attend_sparsely(Step& s, SparseAttentionOp op, int64_t value_width) {
    op.y = result(s, op.q, op.heads * value_width);
    record(s, op);
    remember(s, op.window);
    return op.y;
}

Tensor short_conv(Step& s, const Tensor& x, Vector taps, const Ring& history) {
    const Tensor y = record(s, ShortConvOp{result(s, x, x.cols), {x, history}, taps});
    remember(s, {x, history});
    return y;
}

Tensor delta_rule(Step& s, DeltaRuleOp op) {
    op.y = result(s, op.v, op.v.cols);
    return record(s, op);
}

Choice route(Step& s, const Tensor& x, const Weight& router, Vector bias, const Routing& routing,
             const uint8_t* table) {
    const int64_t pairs = x.rows * routing.top_k;
    const RouteOp op = {take<int32_t>(s.arena, pairs),
                        take<float>(s.arena, pairs),
                        exact_linear(s, x, router),
                        bias,
                        routing,
                        table};
    s.ops.emplace_back(op);
    return {routing.top_k, op.ids, op.weights};
}

static void survey_experts(Step& s, const ExpertCall& call) {
    const int64_t count = std::ssize(call.experts), bytes = expert_bytes(call.experts[0]);
    survey_weights(s, count == 1 ? &Survey::trunk_bytes : &Survey::routed_bytes, count * bytes);
    (count == 1 ? s.survey.mlp_bytes : s.survey.routed_token_bytes) += call.top_k * bytes;
    chain_declare(*s.chain, call);
}

Tensor run_experts(Step& s, const Tensor& x, std::span<const Expert> experts, Activation activation,
                   const Choice& choice) {
    const ExpertCall call = {result(s, x, x.cols), x,          experts,       activation,
                             choice.top_k,         choice.ids, choice.weights};
    flush(s);
    if (!s.batch) survey_experts(s, call);
    if (!running(s)) return call.y;
    if (std::any_of(choice.ids, choice.ids + x.rows * choice.top_k, [](int32_t id) { return id < 0; }))
        s.status = fail(
            "the router scores of layer %ld are not finite, or its table names no expert; the checkpoint is "
            "probably damaged",
            s.layer);
    else
        s.status = chain_run(*s.chain, call);
    return call.y;
}

Tensor mlp(Step& s, const Tensor& x, const Expert& expert, Activation activation) {
    auto* ids = take<int32_t>(s.arena, x.rows);
    auto* weights = take<float>(s.arena, x.rows);
    flush(s);  // recorded ops may still use the memory of an ended Scope
    if (running(s)) {
        std::fill_n(ids, x.rows, 0);
        std::fill_n(weights, x.rows, 1.0f);
    }
    return run_experts(s, x, {&expert, 1}, activation, {1, ids, weights});
}

}  // namespace spillway
