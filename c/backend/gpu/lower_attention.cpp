// The tasks of the ops that read a sequence's past: attention, the indexer and the delta rule.
#include "backend/gpu/kernels/delta_rule.h"
#include "backend/gpu/kernels/indexer.h"
#include "backend/gpu/lowering.h"

namespace spillway {

// `operands` are all but the window.
static void add_attention_rows(Lowering& l, const Attention& a, Footprint operands, const Footprint& window) {
    Schedule& schedule = l.gpu.schedule;
    if constexpr (kHasNvidiaKernels) {
        if (tensor_cores_can_attend(a)) {
            if (a.window_rows > 0) {
                const int64_t bytes =
                    narrow_window_rows(a.rows, a.window_rows, a.window_step) * a.key_cols * 2;
                Footprint copying = window;
                note(copying, access_of(a.narrow_window, bytes, true));
                note(operands, access_of(a.narrow_window, bytes, false));
                add_launch(schedule, copying, copy_window(a));
            }
            return add_launch(schedule, operands, tensor_attention(a));
        }
    }
    for (const Access& access : std::span(window.accesses, window.count)) note(operands, access);
    add_launch(schedule, operands, float_attention(a));
}

// Long spans are taken one by one, and short ones a few rows at a time, which bounds their partial sums.
static void add_attention(Lowering& l, Attention a) {
    constexpr int64_t kWaveRows = 16;
    Footprint operands = std::exchange(l.footprint, {});
    a.window = in(l, a.window);
    const Footprint window = std::exchange(l.footprint, {});
    const int64_t wave_rows = std::min(a.q.rows, kWaveRows),
                  floats = wave_rows * a.heads * kMaxChunks * partial_floats(a.value_cols);
    if (a.window_rows > 0)
        a.narrow_window =
            take_bytes(l.builder.scratch, (wave_rows * a.window_rows + a.q.rows) * a.key_cols * 2);
    const bool in_waves = l.mode < Mode::measure_pass || l.pass().is_short || a.sees_span;
    if (in_waves) a.partials = take<float>(l.builder.scratch, floats);
    if (!l.runs()) return;
    a.batch = l.pass().rows;
    a.window_step = in_waves ? a.window_rows : 1;
    if (!in_waves) {
        for (const Span& span : l.pass().spans) {
            a.first_row = int(span.first_row);
            a.rows = int(span.rows);
            add_attention_rows(l, a, operands, window);
        }
        return;
    }
    Footprint merging;
    note(operands, access_of(a.partials, floats * int64_t(sizeof(float)), true));
    note(merging, access_of(a.partials, floats * int64_t(sizeof(float)), false));
    note(merging, a.y, true);
    for (a.first_row = 0; a.first_row < a.q.rows; a.first_row += kWaveRows) {
        a.rows = int(std::min(kWaveRows, a.q.rows - a.first_row));
        add_attention_rows(l, a, operands, window);
        add_launch(l.gpu.schedule, merging, merge_chunks(a));
        if (a.rows == a.q.rows && l.pass().is_short) offer_to_stage(builder_for(l, a.y), a.y, a);
    }
}

void lower(Lowering& l, const AttentionOp& op) {
    const auto heads = int(op.q.cols / op.keys.width);
    add_attention(l, {.y = out(l, op.y),
                      .q = in(l, op.q),
                      .heads = heads,
                      .group = heads / int(op.keys.heads),
                      .key_cols = int(op.keys.width),
                      .value_cols = int(op.y.cols / heads),
                      .keys = use(l, op.keys, false),
                      .values = use(l, op.values, false),
                      .scale = op.scale});
}

static Selection use(Lowering& l, const Selection& selection, int64_t rows, bool writes) {
    return {use(l, selection.rows, rows * selection.top_k, writes), selection.top_k};
}

void lower(Lowering& l, const SparseAttentionOp& op) {
    const Paged cache = use(l, op.cache, false);
    add_attention(l, {.y = out(l, op.y),
                      .q = in(l, op.q),
                      .heads = int(op.heads),
                      .group = int(op.heads),
                      .key_cols = int(op.q.cols / op.heads),
                      .value_cols = int(op.y.cols / op.heads),
                      .keys = cache,
                      .values = cache,
                      .selection = use(l, op.selection, op.q.rows, false),
                      .window = op.window,
                      .window_rows = int(op.window_rows),
                      .sees_span = op.sees_span,
                      .sinks = uploaded(l, op.sinks).data(),
                      .scale = op.scale});
}

static Launch scores_launch(const Indexing& a) {
    if constexpr (kHasNvidiaKernels)
        if (tensor_cores_can_score(a.op)) return tensor_scores(a);
    return float_scores(a);
}

void lower(Lowering& l, const IndexerOp& op) {
    const Pass& pass = l.pass();
    Indexing a = {{},
                  pass.rows,
                  {op.selection, in(l, op.q), in(l, op.weights), use(l, op.keys, false)},
                  0,
                  0,
                  l.gpu.layers.scores,
                  pass.score_stride};
    note(l.footprint, access_of(a.scores, 1, true));
    const Footprint scoring = std::exchange(l.footprint, {});
    a.op.selection = use(l, op.selection, op.q.rows, true);
    note(l.footprint, access_of(a.scores, 1, false));
    const Footprint selecting = std::exchange(l.footprint, {});
    for (; l.runs() && a.first_row < op.q.rows; a.first_row += a.rows) {
        a.rows = int(std::min(pass.slice_rows, op.q.rows - a.first_row));
        add_launch(l.gpu.schedule, scoring, scores_launch(a));
        add_launch(l.gpu.schedule, selecting, select_best(a));
    }
}

void lower(Lowering& l, const DeltaRuleOp& op) {
    use_state(l, &LayerNeeds::first_fixed_byte, op.state.offset_bytes, true);
    const DeltaRule a = {
        {},
        l.pass().device_spans,
        {out(l, op.y), in(l, op.q), in(l, op.k), in(l, op.v), in(l, op.decay), in(l, op.beta),
         uploaded(l, op.decay_bias), uploaded(l, op.a_log), op.lower_bound, op.state}};
    if (l.runs()) add_launch(l.gpu.schedule, l.footprint, delta_rule(a, std::ssize(l.pass().spans)));
    l.footprint = {};
}

}  // namespace spillway
