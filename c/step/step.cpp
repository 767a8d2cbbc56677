#include "step/step.h"

namespace spillway {

static bool running(const Step& s) { return s.batch && s.status.ok(); }

static const LayerTable& gpu_layers_table(const Step& s) { return *s.gpu->table->layers; }

void begin_pass(Step& s, const Batch* batch, uint32_t kind) {
    s.batch = batch;
    s.layer = 0;
    s.arena.used_bytes = 0;
    s.on_gpu = s.placement.first_gpu_layer == 0;
    if (batch && s.gpu) gpu_layers_table(s).begin(s.gpu->self(), *batch, kind);
}

void begin_head_pass(Step& s, const Batch* batch, uint32_t kind, int64_t layer) {
    const int64_t used_bytes = s.arena.used_bytes;
    begin_pass(s, batch, kind);
    s.arena.used_bytes = used_bytes;
    s.on_gpu = s.placement.first_gpu_layer < layer;
    begin_layer(s, layer);
}

static void measure_layer(Step& s) {
    std::vector<LayerNeeds>& layers = s.dry_run.layer_needs;
    layers.resize(std::max(layers.size(), size_t(s.layer + 1)));
    const int64_t weight_bytes = layers[s.layer].weight_bytes;
    gpu_layers_table(s).measure(s.gpu->self(), s.ops, &layers[s.layer]);
    if (s.repeats_weights) layers[s.layer].weight_bytes = weight_bytes;
    if (s.loading && s.status.ok()) s.status = gpu_layers_table(s).upload(s.gpu->self(), s.ops);
}

void flush(Step& s) {
    if (s.ops.empty()) return;
    if (running(s) && s.on_gpu) gpu_layers_table(s).run(s.gpu->self(), s.ops);
    if (running(s) && !s.on_gpu) s.status = run_on_host(s, s.ops);
    if (!s.batch && s.on_gpu) measure_layer(s);
    s.ops.clear();
}

void to_device(Step& s, const Tensor& x) {
    flush(s);
    if (running(s) && s.on_gpu) gpu_layers_table(s).send(s.gpu->self(), bytes_of(x), false);
}

void to_host(Step& s, std::initializer_list<Bytes> values) {
    flush(s);
    if (running(s) && s.on_gpu) s.status = gpu_layers_table(s).fetch(s.gpu->self(), values);
}

void begin_layer(Step& s, int64_t layer) {
    // A GPU starts on the first layers while the rest are recorded. Long steps report each layer.
    constexpr int64_t kHeadStartLayers = 2;
    const bool moves = !s.on_gpu && layer >= s.placement.first_gpu_layer;
    if (moves || !s.batch || s.rows > kShortSpanRows || layer == kHeadStartLayers) flush(s);
    if (moves && running(s))
        gpu_layers_table(s).send(s.gpu->self(), {s.arena.base, size_t(s.arena.used_bytes)}, false);
    s.on_gpu |= moves;
    s.layer = layer;
    if (s.status.ok() && s.between_layers) s.status = s.between_layers(s.context, layer);
}

static void note_trunk(Step& s, const TrunkUse& use, int64_t read_bytes) {
    if (s.batch) return;
    s.dry_run.trunk_bytes += read_bytes;
    s.dry_run.trunk.push_back(use);
}

static void note_flops(Step& s, const Tensor& x, int64_t weights) {
    if (!s.batch) s.dry_run.token_flops += 2 * double(weights * x.rows) / double(s.rows);
}

template <class SomeOp>
static Tensor record(Step& s, const SomeOp& op) {
    s.ops.emplace_back(op);
    return op.y;
}

static Tensor result(Step& s, const Tensor& x, int64_t cols) { return take_tensor(s.arena, x.rows, cols); }

Tensor blank(Step& s, int64_t cols) { return take_tensor(s.arena, s.rows, cols); }

Tensor embed(Step& s, const Weight& table, float scale) {
    if (!s.batch) s.dry_run.tables.push_back(table);
    s.dry_run.embedding_slot_bytes = slot_bytes(table);
    const EmbedOp op = {blank(s, table.cols), table, scale};
    if (!s.on_gpu || s.placement.embedding) return record(s, op);
    if (const Op lookup = op; running(s)) s.status = run_on_host(s, {&lookup, 1});
    to_device(s, op.y);
    return op.y;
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
    note_trunk(s, {read_request(w), s.layer, false}, weight_bytes(w));
    note_flops(s, x, w.rows * w.cols);
    auto* op = s.ops.empty() ? nullptr : std::get_if<MatmulOp>(&s.ops.back());
    if (!op || op->x.data != x.data || op->x.cols != x.cols || op->exact != exact ||
        op->w[0].format != w.format || op->matrices == MatmulOp::kMaxMatrices)
        op = &std::get<MatmulOp>(
            s.ops.emplace_back(MatmulOp{.x = x, .y = {}, .w = {}, .matrices = 0, .exact = exact}));
    op->w[op->matrices] = w;
    return op->y[op->matrices++] = result(s, x, w.rows);
}

Tensor linear(Step& s, const Tensor& x, const Weight& w) { return matmul(s, x, w, s.chain->exact); }

Tensor linear_again(Step& s, const Tensor& x, const Weight& w) {
    if (s.batch) return linear(s, x, w);
    flush(s);
    s.repeats_weights = true;
    const Tensor y = linear(s, x, w);
    flush(s);
    s.repeats_weights = false;
    return y;
}

Tensor exact_linear(Step& s, const Tensor& x, const Weight& w) { return matmul(s, x, w, true); }

static Tensor head_matmul(Step& s, const Tensor& x, const HeadMatrices& m, int64_t head_cols,
                          bool transposed) {
    note_trunk(s, {read_request(m.w), s.layer, false}, weight_bytes(m.w) * m.heads * m.rows / m.w.rows);
    note_flops(s, x, m.heads * m.rows * m.w.cols);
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
    s.dry_run.indexer_keys = keys;
    s.ops.emplace_back(IndexerOp{selection, q, weights, keys});
}

Tensor previous(Step& s, const Recent& recent) {
    return record(s, PreviousOp{blank(s, recent.ring.width), recent});
}

void remember(Step& s, const Recent& recent) {
    if (recent.ring.rows > 0) s.ops.emplace_back(RememberOp{recent});
}

void compress(Step& s, const CompressOp& op) {
    s.ops.emplace_back(op);
    remember(s, op.values);
    remember(s, op.gates);
}

Tensor attend_sparsely(Step& s, SparseAttentionOp op, int64_t value_width) {
    op.y = result(s, op.q, op.heads * value_width);
    if (op.cache.width == 0) op.cache.format = s.chain->exact ? Format::f32 : Format::f16;
    record(s, op);
    if (!op.sees_span) remember(s, op.window);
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

static RouteOp choose(Step& s, const Tensor& logits, const Router& router) {
    const int64_t pairs = logits.rows * router.routing.top_k;
    return {take<int32_t>(s.arena, pairs),
            take<float>(s.arena, pairs),
            logits,
            router.bias,
            router.routing,
            router.table,
            s.vocab};
}

// Reading ahead takes time when the drives would be idle, and a trunk that streams leaves none. Without
// drives, only a layer's GPU's long steps have a use for guesses.
static const Router* router_to_prefetch(const Step& s, int64_t layer) {
    if (!s.batch || layer >= std::min(s.prefetched_layers, std::ssize(s.dry_run.routers))) return nullptr;
    const bool pays =
        s.chain->streamer ? s.on_gpu || !trunk_is_streaming(s) : s.on_gpu && !has_only_short_spans(*s.batch);
    return pays && s.dry_run.routers[layer].matrix.rows > 0 ? &s.dry_run.routers[layer] : nullptr;
}

void prefetch_first_layer(Step& s) {
    const Router* router = router_to_prefetch(s, 0);
    if (!router || !router->table || !s.chain->streamer || !s.status.ok()) return;
    const Scope scope(s);
    const int64_t top_k = router->routing.top_k;
    auto* ids = take<int32_t>(s.arena, s.rows * top_k);
    for (int64_t pair = 0; pair < s.rows * top_k; pair++)
        ids[pair] = int32_t(table_entry(router->table, s.batch->tokens[pair / top_k] * top_k + pair % top_k));
    s.status = chain_prefetch(*s.chain, {.x = {.rows = s.rows},
                                         .top_k = top_k,
                                         .short_spans = has_only_short_spans(*s.batch),
                                         .next_ids = ids});
}

Choice route(Step& s, const Tensor& x, const Weight& router, Vector bias, const Routing& routing,
             const uint8_t* table) {
    const Router own = {router, bias, routing, table}, *next = router_to_prefetch(s, s.layer + 1);
    const RouteOp op = choose(s, exact_linear(s, x, router), own);
    const RouteOp guess = next ? choose(s, exact_linear(s, x, next->matrix), *next) : RouteOp{};
    s.ops.emplace_back(op);
    if (next) s.ops.emplace_back(guess);
    if (!s.batch) {
        choose(s, result(s, x, router.rows), own);  // the memory of a guess
        s.dry_run.routers.resize(std::max<size_t>(s.dry_run.routers.size(), s.layer + 1));
        s.dry_run.routers[s.layer] = own;
    }
    return {routing.top_k, op.ids, op.weights, guess.ids};
}

static bool gpu_takes(const Step& s, std::span<const Expert> experts) {
    return std::ranges::all_of(
        experts, [&](const Expert& expert) { return takes_expert(*s.gpu, expert, experts[0]); });
}

static bool device_holds(const Step& s, std::span<const Expert> experts) {
    return s.on_gpu && (experts.size() == 1 ? gpu_takes(s, experts) : s.placement.experts);
}

static void note_experts(Step& s, const ExpertCall& call) {
    const Expert& expert = call.experts[0];
    const int64_t count = std::ssize(call.experts), bytes = expert_bytes(expert);
    if (count == 1) note_trunk(s, {read_request(expert), s.layer, true}, bytes);
    note_flops(s, call.x, call.top_k * 3 * expert.gate.rows * expert.gate.cols);
    if (count > 1) {
        s.dry_run.routed_token_bytes += call.top_k * bytes;
        s.dry_run.routed_bytes += count * bytes;
        s.dry_run.routed_layers++;
        s.dry_run.routed_experts += count;
        s.dry_run.top_k = call.top_k;
        for (const Expert& e : call.experts)
            s.dry_run.routed_read_bytes =
                std::max(s.dry_run.routed_read_bytes, read_buffer_bytes(read_request(e)));
        s.dry_run.routed_slot_bytes += count * slot_bytes(expert);
        s.dry_run.mixes_formats |= s.gpu && !gpu_takes(s, call.experts);
    }
    if (device_holds(s, call.experts)) return widen_limits(s.chain->limits, call);
    if (count == 1) s.dry_run.mlp_bytes += bytes;
    chain_declare(*s.chain, call);
}

// The choice and x must be on the host.
static void run_chain(Step& s, ExpertCall call) {
    if (!running(s)) return;
    call.short_spans = has_only_short_spans(*s.batch);
    call.owner = s.on_gpu ? s.gpu : nullptr;
    const bool damaged =
        std::any_of(call.ids, call.ids + call.x.rows * call.top_k, [](int32_t id) { return id < 0; });
    s.status = damaged ? damaged_router(s.layer) : chain_run(*s.chain, call);
}

Tensor run_experts(Step& s, const Tensor& x, std::span<const Expert> experts, Activation activation,
                   const Choice& choice) {
    const int64_t pairs = x.rows * choice.top_k;
    ExpertCall call = {result(s, x, x.cols), x,          experts,       activation,
                       choice.top_k,         choice.ids, choice.weights};
    auto* ids = take<int32_t>(s.arena, choice.ids ? 0 : pairs);
    auto* weights = take<float>(s.arena, choice.ids ? 0 : pairs);
    if (!s.batch) note_experts(s, call);
    if (device_holds(s, experts)) {
        if (running(s)) s.chain->counts.pairs[int(s.gpu->backend)] += pairs;
        return record(s, ExpertsOp{call.y, x, experts, activation, choice.top_k, choice.ids, choice.weights,
                                   s.layer, s.chain->exact});
    }
    if ((call.next_ids = choice.next_ids)) {
        to_host(s, {bytes_of(x), bytes_of(choice.ids, pairs), bytes_of(choice.weights, pairs),
                    bytes_of(choice.next_ids, pairs)});
    } else if (choice.ids) {
        to_host(s, {bytes_of(x), bytes_of(choice.ids, pairs), bytes_of(choice.weights, pairs)});
    } else if (to_host(s, {bytes_of(x)}); running(s)) {
        call.ids = std::fill_n(ids, pairs, 0) - pairs;
        call.weights = std::fill_n(weights, pairs, 1.0f) - pairs;
    }
    run_chain(s, call);
    return call.y;
}

Tensor mlp(Step& s, const Tensor& x, const Expert& expert, Activation activation) {
    return run_experts(s, x, {&expert, 1}, activation, {1, nullptr, nullptr});
}

}  // namespace spillway
