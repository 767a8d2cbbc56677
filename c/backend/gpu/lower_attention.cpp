// The tasks of the ops that read a sequence's past: attention, the indexer and the delta rule.
#include "backend/gpu/lowering.h"

namespace spillway {

static bool has_fast_kernel(const Lowering& l, const Attention& a) {
    return !l.builder.choice.declined.attention && fragments_can_attend(a);
}

// `operands` are all but the window.
static void add_attention_rows(Lowering& l, const Attention& a, Footprint operands, const Footprint& window) {
    Schedule& schedule = *l.builder.schedule;
    const bool is_fast = has_fast_kernel(l, a);
    operands.weight_bytes = INT32_MAX;  // it goes before the row ops of its level
    if constexpr (kHasNvidiaKernels) {
        if (is_fast) {
            if (a.window_rows > 0) {
                const int64_t bytes = narrow_window_rows(a) * a.key_cols * 2;
                Footprint copying = window;
                note(copying, access_of(a.narrow_window, bytes, true));
                note(operands, access_of(a.narrow_window, bytes, false));
                add_launch(schedule, copying, copy_window(a));
            }
            add_launch(schedule, operands, tensor_attention(a, l.builder.choice.cores));
            if (!a.partials && a.rows == a.q.rows && (a.value_cols > 64 || !a.selection.rows))
                offer_to_stage(builder_for(l, tensor_of(a.y)), tensor_of(a.y), a);
            return;
        }
    }
    for (const Access& access : std::span(window.accesses, window.count)) note(operands, access);
    if constexpr (!kHasNvidiaKernels)
        if (is_fast && !has_lone_queries(a)) return add_launch(schedule, operands, tile_attention(a));
    add_launch(schedule, operands, float_attention(a, is_fast));
}

// Where a row's heads do not fill a block, the rows that select all that they see share their keys instead.
static void add_long_span(Lowering& l, Attention a, const Selection& selection, const Span& span,
                          const Footprint& operands, const Footprint& window) {
    const bool shares_keys = a.group < a.heads && a.window_rows == 0 && a.keys.ratio_bits == 0;
    const auto dense_rows = int(shares_keys ? rows_that_select_all(selection, span) : 0);
    a.first_row = int(span.first_row) + dense_rows;
    a.rows = int(span.rows) - dense_rows;
    if (a.rows > 0) add_attention_rows(l, a, operands, window);
    a.first_row = int(span.first_row);
    a.rows = dense_rows;
    a.selection = on_gpu(Selection{});
    if (a.rows > 0) add_attention_rows(l, a, operands, window);
}

// Long spans are taken one by one, and short ones a few rows at a time, which bounds their partial sums.
static void add_attention(Lowering& l, Attention a, const Selection& selection, Recent recent,
                          Footprint operands) {
    constexpr int kWaveRows = 16;
    a.selection = on_gpu(selection);
    a.window = on_gpu(recent);
    Operands of_window;
    of_window.read(recent);
    const Footprint window = footprint_of(l, std::as_const(of_window));
    const int64_t wave_rows = std::min(a.q.rows, kWaveRows),
                  floats = wave_rows * a.heads * kMaxChunks * partial_floats(a.value_cols);
    if (kHasNvidiaKernels && a.window_rows > 0)
        a.narrow_window =
            take_bytes(l.builder.scratch, (wave_rows * a.window_rows + a.q.rows) * a.key_cols * 2);
    const bool in_waves = l.is_worst_case || l.batch.is_short || a.sees_span;
    if (in_waves) a.partials = take<float>(l.builder.scratch, floats);
    if (!l.runs()) return;
    a.batch = l.batch.rows;
    a.window_step = in_waves ? a.window_rows : 1;
    if (!in_waves) {
        for (const Span& span : l.batch.spans) add_long_span(l, a, selection, span, operands, window);
        return;
    }
    Footprint merging;
    note(operands, access_of(a.partials, floats * int64_t(sizeof(float)), true));
    note(merging, access_of(a.partials, floats * int64_t(sizeof(float)), false));
    note(merging, tensor_of(a.y), true);
    for (a.first_row = 0; a.first_row < a.q.rows; a.first_row += kWaveRows) {
        a.rows = std::min(kWaveRows, a.q.rows - a.first_row);
        add_attention_rows(l, a, operands, window);
        add_launch(*l.builder.schedule, merging, merge_chunks(a));
        if (a.rows == a.q.rows && l.batch.is_short && a.value_cols % 4 == 0)
            offer_to_stage(builder_for(l, tensor_of(a.y)), tensor_of(a.y), a);
    }
}

void lower(Lowering& l, const AttentionOp& op) {
    const auto heads = int(op.q.cols / op.keys.width);
    add_attention(l,
                  {.y = on_gpu(op.y),
                   .q = on_gpu(op.q),
                   .heads = heads,
                   .group = heads / int(op.keys.heads),
                   .key_cols = int(op.keys.width),
                   .value_cols = int(op.y.cols / heads),
                   .keys = on_gpu(op.keys),
                   .values = on_gpu(op.values),
                   .scale = op.scale},
                  op.selection, {}, footprint_of(l, op));
}

// Makes a copy of the queries, normed and rotated. It can lie in y, since every kernel reads a query before
// it writes that query's result.
static Tensor prepare_queries(Lowering& l, const SparseAttentionOp& op) {
    const Tensor& q = op.y;
    if (op.norms_queries)
        lower(l, RmsNormOp{q, op.q, op.q.cols / op.heads, {}, op.query_eps});
    else
        lower(l, ScaleOp{q, op.q, 1, false});
    if (!op.rotation.frequencies.empty()) add_rope(l, {q, op.rotation}, false);
    return q;
}

void lower(Lowering& l, const SparseAttentionOp& op) {
    Attention a = {.y = on_gpu(op.y),
                   .q = on_gpu(op.q),
                   .heads = int(op.heads),
                   .group = int(op.heads),
                   .key_cols = int(op.q.cols / op.heads),
                   .value_cols = int(op.y.cols / op.heads),
                   .keys = on_gpu(op.cache),
                   .values = on_gpu(op.cache),
                   .window = on_gpu(op.window),
                   .window_rows = int(op.window_rows),
                   .sees_span = op.sees_span,
                   .sinks = on_gpu(op.sinks),
                   .scale = op.scale};
    // The norm and the rotations run as row ops wherever the attention kernel cannot fuse them.
    const Rotation& r = op.rotation;
    const bool turns = !r.frequencies.empty(),
               turns_neighbours = !turns || (r.interleaved && r.first_col % 2 == 0);
    const bool is_fused =
        kHasNvidiaKernels && has_fast_kernel(l, a) && a.key_cols == kFusedKeyCols && turns_neighbours;
    const bool turns_back = is_fused || (turns_neighbours && !(kHasNvidiaKernels && has_fast_kernel(l, a)) &&
                                         (l.batch.is_short || op.sees_span));
    SparseAttentionOp touched = op;
    touched.window = {};
    if (is_fused) {
        a.norms_queries = op.norms_queries;
        a.query_eps = op.query_eps;
    } else if (turns || op.norms_queries) {
        touched.q = prepare_queries(l, op);
        a.q = on_gpu(touched.q);
    }
    if (turns_back) a.rotation = on_gpu(r);
    add_attention(l, a, op.selection, op.window, footprint_of(l, touched));
    if (turns && !turns_back) add_rope(l, {op.y, r}, true);
}

// Scores the keys for one slice of rows.
static void add_scores(Lowering& l, Indexing a, const Footprint& footprint) {
    Schedule& schedule = *l.builder.schedule;
    if (l.builder.choice.declined.indexer || !fragments_can_score(a))
        return add_launch(schedule, footprint, float_scores(a));
    if constexpr (kHasNvidiaKernels) {
        if (l.batch.is_short || !has_long_scores(a)) return add_launch(schedule, footprint, tensor_scores(a));
        for (const Span& span : l.batch.spans) {
            a.span_row = std::max(a.first_row, int(span.first_row));
            a.span_rows = std::min(a.first_row + a.rows, int(span.first_row + span.rows)) - a.span_row;
            if (a.span_rows > 0)
                add_launch(schedule, footprint,
                           long_scores(a, (span.position + span.rows) >> a.keys.ratio_bits));
        }
    } else {
        add_launch(schedule, footprint, tile_scores(a));
    }
}

void lower(Lowering& l, const IndexerOp& op) {
    if (!l.runs()) return;
    const BatchView& batch = l.batch;
    Indexing a = {
        {}, batch.rows, on_gpu(op.selection), on_gpu(op.q),       on_gpu(op.weights), on_gpu(op.keys),
        0,  0,          batch.scores,         batch.score_stride, on_gpu(op.among)};
    Footprint scoring = footprint_of(l, IndexerOp{{}, op.q, op.weights, op.keys, {}, op.among}),
              selecting = footprint_of(l, IndexerOp{op.selection, {.rows = op.q.rows}, {}, {}, {}, op.among}),
              listing = footprint_of(l, IndexerOp{op.candidates, {.rows = op.q.rows}, {}, {}});
    note(scoring, access_of(a.scores, 1, true));
    for (Footprint* reading : {&selecting, &listing}) note(*reading, access_of(a.scores, 1, false));
    for (; a.first_row < op.q.rows; a.first_row += a.rows) {
        a.rows = int(std::min(batch.slice_rows, op.q.rows - a.first_row));
        add_scores(l, a, scoring);
        add_launch(*l.builder.schedule, selecting, select_best(a));
        if (op.candidates.rows)
            add_launch(*l.builder.schedule, listing, select_candidates(a, on_gpu(op.candidates)));
    }
}

void lower(Lowering& l, const DeltaRuleOp& op) {
    if (!l.runs()) return;
    const Recurrent& state = op.state;
    const DeltaRule a = {{},
                         l.batch.device_spans,
                         on_gpu(op.y),
                         on_gpu(op.q),
                         on_gpu(op.k),
                         on_gpu(op.v),
                         on_gpu(op.decay),
                         on_gpu(op.beta),
                         on_gpu(op.decay_bias),
                         on_gpu(op.a_log),
                         op.lower_bound,
                         state.offset_bytes,
                         state.log_offset_bytes,
                         int(state.heads),
                         int(state.dim),
                         int(state.log_rows)};
    add_launch(
        *l.builder.schedule, footprint_of(l, op),
        delta_rule(a, std::ssize(l.batch.spans), !l.batch.is_short, l.builder.choice.cores.multiprocessors));
}

}  // namespace spillway
