#include "step/step.h"

#include <cassert>

namespace spillway {

static void append_op(Step& s, const Op& op) {
    s.program.ops.push_back(op);
    s.program.layer_of_op.push_back(int32_t(s.layer));
}

template <class SomeOp>
static Tensor record(Step& s, const SomeOp& op) {
    append_op(s, op);
    return op.y;
}

template <class T>
static T* new_list(Step& s, int64_t count) {
    return reinterpret_cast<T*>(new_buffer(s.program, count * int64_t(sizeof(T))));
}

static Tensor new_tensor(Step& s, int64_t rows, int64_t cols) {
    return {new_list<float>(s, rows * padded_stride(cols)), rows, cols, padded_stride(cols)};
}

static Tensor result(Step& s, const Tensor& x, int64_t cols) { return new_tensor(s, x.rows, cols); }

Tensor blank(Step& s, int64_t cols) { return new_tensor(s, s.rows, cols); }

Tensor embed(Step& s, const Weight& table, float scale) {
    return record(s, EmbedOp{blank(s, table.cols), table, scale});
}

Tensor look_up(Step& s, const NgramTable& table, int64_t cols) {
    return record(s, LookupOp{blank(s, cols), &table});
}

Tensor pick_outputs(Step& s, const Tensor& x) {
    return record(s, PickOutputsOp{new_tensor(s, s.output_rows, x.cols), x});
}

void assign(Step& s, const Tensor& y, const Tensor& x, float scale) {
    record(s, ScaleOp{y, x, scale, false});
}

void add(Step& s, const Tensor& y, const Tensor& x, float scale) { record(s, ScaleOp{y, x, scale, true}); }

void sigmoid_gate(Step& s, const Tensor& y, const Tensor& gate, int64_t heads) {
    record(s, GateOp{y, gate, heads});
}

void silu_gate(Step& s, const Tensor& y, const Tensor& gate) { record(s, GateOp{y, gate, 1, true}); }

Tensor rmsnorm(Step& s, const Tensor& x, Vector gain, float eps) {
    return record(s, RmsNormOp{result(s, x, x.cols), x, std::ssize(gain), gain, eps});
}

Tensor rms(Step& s, const Tensor& x, int64_t width, float eps, Vector gain) {
    return record(s, RmsNormOp{result(s, x, x.cols), x, width, gain, eps});
}

Tensor rmsnorm_heads(Step& s, const Tensor& x, int64_t heads, int64_t width, Vector gain, float eps) {
    return record(s, RmsNormOp{result(s, x, heads * width), x, width, gain, eps});
}

Tensor layernorm(Step& s, const Tensor& x, Vector gain, Vector bias, float eps) {
    return record(s, LayerNormOp{result(s, x, x.cols), x, gain, bias, eps});
}

Tensor read_streams(Step& s, ReadStreamsOp op, int64_t width, bool only_mix) {
    op.y = only_mix ? Tensor{nullptr, op.streams.rows, width} : result(s, op.streams, width);
    return record(s, op);
}

void write_streams(Step& s, const Tensor& streams, const Tensor& x, const Tensor& mix) {
    append_op(s, WriteStreamsOp{streams, x, mix});
}

Tensor sum_streams(Step& s, const Tensor& streams, int64_t width, const Tensor& weights) {
    return record(s, SumStreamsOp{result(s, streams, width), streams, weights});
}

Tensor gate_streams(Step& s, GateStreamsOp op) {
    op.y = op.add ? op.streams : result(s, op.streams, op.streams.cols);
    return record(s, op);
}

Tensor mix_residuals(Step& s, const Tensor& bank, const Tensor& x, Vector gain, Vector query, float eps) {
    return record(s, MixResidualsOp{result(s, x, x.cols), bank, x, gain, query, eps});
}

static Tensor matmul(Step& s, const Tensor& x, const Weight& w, bool exact) {
    assert(x.cols == w.cols);
    std::vector<Op>& ops = s.program.ops;
    const auto* last = ops.empty() ? nullptr : std::get_if<MatmulOp>(&ops.back());
    if (!last || last->x.data != x.data || last->x.cols != x.cols || last->exact != exact ||
        !same_formats(last->w[0], w) || last->matrices == MatmulOp::kMaxMatrices)
        append_op(s, MatmulOp{.x = x, .y = {}, .w = {}, .matrices = 0, .exact = exact});
    auto* op = std::get_if<MatmulOp>(&ops.back());
    op->w[op->matrices] = w;
    return op->y[op->matrices++] = result(s, x, w.rows);
}

Tensor linear(Step& s, const Tensor& x, const Weight& w) { return matmul(s, x, w, s.exact); }

Tensor exact_linear(Step& s, const Tensor& x, const Weight& w) { return matmul(s, x, w, true); }

static Tensor head_matmul(Step& s, const Tensor& x, const HeadMatrices& m, int64_t tail_cols,
                          bool transposed) {
    const Tensor room = result(s, x, m.heads * ((transposed ? m.w.cols : m.rows) + tail_cols));
    const Tensor y = record(s, HeadMatmulOp{room, x, m.w, m.heads, m.first_row, m.rows, transposed, s.exact});
    return tail_cols == 0 ? y : record(s, CopyHeadTailsOp{y, x, m.heads, tail_cols});
}

Tensor head_linear(Step& s, const Tensor& x, const HeadMatrices& m, int64_t tail_cols) {
    return head_matmul(s, x, m, tail_cols, false);
}

Tensor head_linear_transposed(Step& s, const Tensor& x, const HeadMatrices& m, int64_t tail_cols) {
    return head_matmul(s, x, m, tail_cols, true);
}

void rope(Step& s, const Tensor& x, const Rotation& rotation) {
    if (!rotation.frequencies.empty()) append_op(s, RopeOp{x, rotation});
}

void append(Step& s, const Paged& cache, const Tensor& x) { append_op(s, AppendOp{x, cache}); }

Tensor attend(Step& s, const Tensor& q, const Paged& keys, const Paged& values, int64_t value_width,
              float scale, const Selection& selection) {
    const Tensor y = result(s, q, q.cols / keys.width * value_width);
    return record(s, AttentionOp{y, q, keys, values, scale, selection});
}

Selection blank_selection(Step& s, int64_t top_k, int64_t pool, int64_t least_tail) {
    return {new_list<int32_t>(s, s.rows * top_k), top_k, pool, least_tail};
}

void select_keys(Step& s, const IndexerOp& op) { append_op(s, op); }

Tensor previous(Step& s, const Recent& recent) {
    return record(s, PreviousOp{blank(s, recent.ring.width), recent});
}

void remember(Step& s, const Recent& recent) {
    if (recent.ring.rows > 0) append_op(s, RememberOp{recent});
}

void compress(Step& s, const CompressOp& op) {
    append_op(s, op);
    remember(s, op.values);
    remember(s, op.gates);
}

Tensor attend_sparsely(Step& s, SparseAttentionOp op, int64_t value_width) {
    op.y = result(s, op.q, op.heads * value_width);
    if (op.cache.width == 0) op.cache.format = s.exact ? Format::f32 : Format::f16;
    record(s, op);
    if (!op.sees_span) remember(s, op.window);
    return op.y;
}

Tensor short_conv(Step& s, const Tensor& x, Vector taps, const Ring& history, int64_t dilation) {
    const Tensor y = record(s, ShortConvOp{result(s, x, x.cols), {x, history}, taps, dilation});
    remember(s, {x, history});
    return y;
}

Tensor delta_rule(Step& s, DeltaRuleOp op) {
    op.y = result(s, op.v, op.v.cols);
    return record(s, op);
}

static RouteOp choose(Step& s, const Tensor& logits, const Router& router) {
    const int64_t pairs = logits.rows * router.routing.top_k;
    return {new_list<int32_t>(s, pairs),
            new_list<float>(s, pairs),
            logits,
            router.bias,
            router.routing,
            router.table,
            s.vocab};
}

Choice route(Step& s, const Tensor& x, const Weight& router, Vector bias, const Routing& routing,
             const uint8_t* table) {
    const Router own = {router, bias, routing, table};
    const bool next_runs = s.layer + 1 < std::ssize(s.early_routers) - s.skipped_layers;
    const Router next = next_runs ? s.early_routers[s.layer + 1] : Router{};
    const RouteOp op = choose(s, exact_linear(s, x, router), own);
    const RouteOp guess = next.matrix.rows > 0 ? choose(s, exact_linear(s, x, next.matrix), next) : RouteOp{};
    append_op(s, op);
    if (guess.ids) append_op(s, guess);
    std::vector<Router>& routers = s.program.routers;
    routers.resize(std::max<size_t>(routers.size(), s.layer + 1));
    routers[s.layer] = own;
    return {routing.top_k, op.ids, op.weights, guess.ids};
}

Ticket dispatch_experts(Step& s, const Tensor& x, std::span<const Expert> experts, Activation activation,
                        const Choice& choice) {
    const ExpertsOp call = {result(s, x, x.cols), x,       experts, activation, choice.top_k, choice.ids,
                            choice.weights,       s.layer, s.exact};
    append_op(s, DispatchOp{call, choice.next_ids});
    return call;
}

Tensor combine_experts(Step& s, const Ticket& ticket) {
    append_op(s, CombineOp{ticket});
    return ticket.y;
}

Tensor mlp(Step& s, const Tensor& x, const Expert& expert, Activation activation) {
    return record(
        s,
        ExpertsOp{result(s, x, x.cols), x, {&expert, 1}, activation, 1, nullptr, nullptr, s.layer, s.exact});
}

}  // namespace spillway
