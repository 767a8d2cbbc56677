// From ops to tasks. Each op names its operands once, through the calls below, and that one walk measures
// what it needs, uploads its weights, or schedules it with the device's addresses.
#include "backend/gpu/gpu.h"
#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/delta_rule.h"
#include "backend/gpu/kernels/indexer.h"

namespace spillway {

enum class Mode { measure, keep, rehearse, run };  // a rehearsal measures for the pass in progress

struct Lowering {
    Gpu& gpu;
    Mode mode;
    Builder builder = {};
    Footprint footprint = {};  // of the operands named since the last task
    HomeNeeds needs = {};
    Status status = {};

    const Pass& pass() const { return gpu.home.pass; }
    bool runs() const { return mode == Mode::run; }
};

// ---- Operands

template <class T>
static T* in_arena(const Lowering& l, T* p) {
    return l.runs() && p ? reinterpret_cast<T*>(on_device(l.gpu.home.arena, p)) : p;
}

static Tensor placed(const Lowering& l, const Tensor& t) {
    return {in_arena(l, t.data), t.rows, t.cols, t.stride};
}

static Tensor use(Lowering& l, const Tensor& t, bool writes, bool by_row = true) {
    note(l.footprint, placed(l, t), writes, by_row);
    return placed(l, t);
}

static Tensor in(Lowering& l, const Tensor& t) { return use(l, t, false); }
static Tensor out(Lowering& l, const Tensor& t) { return use(l, t, true); }

template <class T>
static T* use(Lowering& l, T* values, int64_t count, bool writes) {
    if (values) note(l.footprint, access_of(in_arena(l, values), count * int64_t(sizeof(T)), writes));
    return in_arena(l, values);
}

// State has addresses of its own, beyond any real ones. Rows share it unless each is a span.
static void use_state(Lowering& l, int64_t HomeNeeds::*first_byte, int64_t offset_bytes, bool writes) {
    l.needs.*first_byte = std::min(l.needs.*first_byte, offset_bytes);
    const uintptr_t space = uintptr_t(first_byte == &HomeNeeds::first_page_byte ? 1 : 2) << 60;
    note(l.footprint, {space + uintptr_t(offset_bytes), 1, 1, 1, writes, l.pass().has_single_rows});
}

static Paged use(Lowering& l, const Paged& cache, bool writes) {
    if (cache.width > 0) use_state(l, &HomeNeeds::first_page_byte, cache.offset_bytes, writes);
    return cache;
}

static Recent in(Lowering& l, const Recent& recent) {
    if (recent.ring.rows > 0) use_state(l, &HomeNeeds::first_fixed_byte, recent.ring.offset_bytes, false);
    return {use(l, recent.x, false, l.pass().has_single_rows), recent.ring};
}

// The device's copy of `bytes` that are known by a host address; write(copy) makes it.
template <class Write>
static const uint8_t* kept(Lowering& l, const void* address, int64_t bytes, const Write& write) {
    l.needs.weight_bytes += bytes;
    if (l.mode == Mode::measure || l.mode == Mode::rehearse || bytes == 0 || !l.status.ok()) return nullptr;
    Home& home = l.gpu.home;
    if (const auto found = home.kept.find({address, bytes}); found != home.kept.end()) return found->second;
    if (l.runs() || home.weights.used_bytes + bytes > home.weights.capacity_bytes) {
        l.status = fail("an op uses weights that were not planned for the GPU");
        return nullptr;
    }
    uint8_t* copy = home.kept[{address, bytes}] = take_bytes(home.weights, bytes);
    l.status = write(copy);
    return copy;
}

static Weight kept(Lowering& l, const Weight& w) {
    return in_slot(w,
                   kept(l, w.codes, slot_bytes(w), [&](uint8_t* to) { return upload(l.gpu.bus, to, {w}); }));
}

static const uint8_t* kept(Lowering& l, std::span<const uint8_t> bytes) {
    return kept(l, bytes.data(), round_up(std::ssize(bytes), kSlotAlignBytes),
                [&](uint8_t* to) { return upload(l.gpu.bus, to, bytes); });
}

static Vector kept(Lowering& l, Vector v) {
    const Vector copy = {reinterpret_cast<const float*>(kept(l, bytes_of(v.data(), std::ssize(v)))),
                         v.size()};
    if (l.footprint.vector_count < Footprint::kMostVectors && !v.empty())
        l.footprint.vectors[l.footprint.vector_count++] = copy;
    return copy;
}

static Rotation kept(Lowering& l, Rotation rotation) {
    rotation.frequencies = kept(l, rotation.frequencies);
    return rotation;
}

// ---- Tasks

static void add(Lowering& l, int64_t rows, const RowOp& op) {
    if (l.runs() && rows > 0) add_row_op(l.gpu.schedule, l.footprint, rows, op);
    l.footprint = {};
}

template <class SomeOp>
static void add(Lowering& l, const SomeOp& op) {
    add(l, op.y.rows, op);
}

// The next row op treats each run of `unit_cols` of its `cols` columns alone.
static void allow_split(Lowering& l, int64_t cols, int64_t unit_cols = 1) {
    if (l.pass().is_short && kPartCols % unit_cols == 0) l.footprint.split_cols = cols;
}

static Builder& builder_for(Lowering& l, const Tensor& x) {
    // The head of a long pass often has only a row for each span.
    l.builder.many_tokens =
        l.mode < Mode::rehearse || (!l.pass().is_short && x.rows > std::ssize(l.pass().spans));
    return l.builder;
}

// ---- Row ops

static void lower(Lowering& l, const EmbedOp& op) {
    add(l, EmbedOp{out(l, op.y), kept(l, op.table), op.scale});
}

static void lower(Lowering& l, const PickOutputsOp& op) {
    add(l, PickOutputsOp{out(l, op.y), use(l, op.x, false, false)});
}

static void lower(Lowering& l, const ScaleOp& op) {
    allow_split(l, op.y.cols);
    add(l, ScaleOp{out(l, op.y), in(l, op.x), op.scale, op.add});
}

static void lower(Lowering& l, const GateOp& op) {
    allow_split(l, op.y.cols);
    add(l, GateOp{out(l, op.y), in(l, op.gate)});
}

static void lower(Lowering& l, const RmsNormOp& op) {
    allow_split(l, op.x.cols, op.width);
    l.footprint.aligned = op.width % 4 == 0;
    const StagingNormOp placed_op = {{out(l, op.y), in(l, op.x), op.width, kept(l, op.gain), op.eps}};
    add(l, op.y.rows, placed_op);
    if (op.width % 8 == 0 && op.y.rows > 0) offer_to_stage(builder_for(l, op.y), placed_op.norm.y, placed_op);
}

static void lower(Lowering& l, const LayerNormOp& op) {
    add(l, LayerNormOp{out(l, op.y), in(l, op.x), kept(l, op.gain), kept(l, op.bias), op.eps});
}

static void lower(Lowering& l, const CopyHeadTailsOp& op) {
    add(l, CopyHeadTailsOp{out(l, op.y), in(l, op.x), op.heads, op.width});
}

static void lower(Lowering& l, const MixResidualsOp& op) {
    add(l, MixResidualsOp{out(l, op.y), in(l, op.bank), in(l, op.x), kept(l, op.gain), kept(l, op.query),
                          op.eps});
}

static void lower(Lowering& l, const ReadStreamsOp& op) {
    add(l, ReadStreamsOp{out(l, op.y), in(l, op.streams), out(l, op.mix), kept(l, op.base), kept(l, op.scale),
                         op.sinkhorn_rounds, op.eps, op.norm_eps});
    const int64_t m = op.streams.cols / op.y.cols;
    if (op.mix.cols == m) return;
    l.footprint.can_wait = l.pass().is_short;
    add(l, op.y.rows, BalanceOp{out(l, op.mix), int(m), int(op.sinkhorn_rounds), op.eps});
}

static void lower(Lowering& l, const WriteStreamsOp& op) {
    allow_split(l, op.x.cols);
    add(l, op.x.rows, WriteStreamsOp{out(l, op.streams), in(l, op.x), in(l, op.mix)});
}

// Attention can turn its own results, if nothing has read them yet.
static bool attention_turns(Lowering& l, const RopeOp& op) {
    Builder::Producer* producer = producer_of(l.builder, op.x);
    auto* a = producer ? std::get_if<Attention>(&producer->arguments) : nullptr;
    const Rotation& r = op.rotation;
    if (!a || !a->rotation.frequencies.empty() || !r.interleaved || r.first_col % 2 != 0 ||
        r.head_cols != a->value_cols || is_touched(l.gpu.schedule, producer->task + 1, op.x, true))
        return false;
    a->rotation = r, a->backwards = op.backwards;
    return amend_launch(l.gpu.schedule, producer->task, {}, merge_chunks(*a));
}

static void lower(Lowering& l, const RopeOp& op) {
    allow_split(l, op.x.cols, op.rotation.head_cols);
    const RopeOp placed_op = {out(l, op.x), kept(l, op.rotation), op.backwards};
    add(l, attention_turns(l, placed_op) ? 0 : op.x.rows, placed_op);
}

static void lower(Lowering& l, const AppendOp& op) {
    add(l, op.x.rows, AppendOp{in(l, op.x), use(l, op.cache, true)});
}

static void lower(Lowering& l, const RememberOp& op) {
    allow_split(l, op.recent.x.cols);
    use_state(l, &HomeNeeds::first_fixed_byte, op.recent.ring.offset_bytes, true);
    add(l, op.recent.x.rows, RememberOp{{in(l, op.recent.x), op.recent.ring}});
}

static void lower(Lowering& l, const PreviousOp& op) { add(l, PreviousOp{out(l, op.y), in(l, op.recent)}); }

static void lower(Lowering& l, const CompressOp& op) {
    add(l, op.values.x.rows,
        CompressOp{in(l, op.values), in(l, op.gates), kept(l, op.position_bias), kept(l, op.gain), op.eps,
                   kept(l, op.rotation), use(l, op.cache, true)});
}

static void lower(Lowering& l, const ShortConvOp& op) {
    allow_split(l, op.y.cols);
    add(l, ShortConvOp{out(l, op.y), in(l, op.input), kept(l, op.taps)});
}

static void lower(Lowering& l, const RouteOp& op) {
    const int64_t top_k = op.routing.top_k, pairs = op.logits.rows * top_k;
    const uint8_t* table =
        kept(l, std::span(op.table, op.table ? size_t(op.vocab * top_k) * sizeof(int64_t) : 0));
    add(l, op.logits.rows,
        RouteOp{use(l, op.ids, pairs, true), use(l, op.weights, pairs, true), in(l, op.logits),
                kept(l, op.bias), op.routing, table, op.vocab});
}

// ---- Products

static void lower(Lowering& l, MatmulOp op) {
    op.x = placed(l, op.x);
    for (int i = 0; i < op.matrices; i++) op.y[i] = placed(l, op.y[i]), op.w[i] = kept(l, op.w[i]);
    if (op.x.rows > 0) add_matmul(builder_for(l, op.x), op);
}

// The ops that share a matrix between them each count their own rows of it.
static void lower(Lowering& l, HeadMatmulOp op) {
    op.x = placed(l, op.x), op.y = placed(l, op.y), op.w = kept(l, op.w);
    l.needs.weight_bytes -= slot_bytes(op.w) * (op.w.rows - op.heads * op.rows) / op.w.rows;
    if (op.x.rows > 0) add_head_matmul(builder_for(l, op.x), op);
}

static void lower(Lowering& l, ExpertsOp op) {
    const int64_t bytes = slot_bytes(op.experts[0]);
    const uint8_t* slots = kept(l, op.experts.data(), std::ssize(op.experts) * bytes, [&](uint8_t* to) {
        for (const Expert& e : op.experts)
            TRY(upload(l.gpu.bus, std::exchange(to, to + bytes), {e.gate, e.up, e.down}));
        return Status{};
    });
    op.x = placed(l, op.x), op.y = placed(l, op.y), op.ids = in_arena(l, op.ids),
    op.weights = in_arena(l, op.weights);
    if (op.x.rows > 0) add_experts(builder_for(l, op.x), op, slots, &l.gpu.bus.words->damaged_layer);
}

// ---- Attention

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
    const bool in_waves = l.mode < Mode::rehearse || l.pass().is_short || a.sees_span;
    if (in_waves) a.partials = take<float>(l.builder.scratch, floats);
    if (!l.runs()) return;
    a.batch = l.pass().rows;
    a.window_step = in_waves ? a.window_rows : 1;
    if (!in_waves) {
        for (const Span& span : l.pass().spans) {
            a.first_row = int(span.first_row), a.rows = int(span.rows);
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

static void lower(Lowering& l, const AttentionOp& op) {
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

static void lower(Lowering& l, const SparseAttentionOp& op) {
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
                      .sinks = kept(l, op.sinks).data(),
                      .scale = op.scale});
}

static Launch scores_launch(const Indexing& a) {
    if constexpr (kHasNvidiaKernels)
        if (tensor_cores_can_score(a.op)) return tensor_scores(a);
    return float_scores(a);
}

static void lower(Lowering& l, const IndexerOp& op) {
    const Pass& pass = l.pass();
    Indexing a = {{},
                  pass.rows,
                  {op.selection, in(l, op.q), in(l, op.weights), use(l, op.keys, false)},
                  0,
                  0,
                  l.gpu.home.scores,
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

static void lower(Lowering& l, const DeltaRuleOp& op) {
    use_state(l, &HomeNeeds::first_fixed_byte, op.state.offset_bytes, true);
    const DeltaRule a = {
        {},
        l.pass().device_spans,
        {out(l, op.y), in(l, op.q), in(l, op.k), in(l, op.v), in(l, op.decay), in(l, op.beta),
         kept(l, op.decay_bias), kept(l, op.a_log), op.lower_bound, op.state}};
    if (l.runs()) add_launch(l.gpu.schedule, l.footprint, delta_rule(a, std::ssize(l.pass().spans)));
    l.footprint = {};
}

// ---- Lists

// Returns the scratch that the op took.
static int64_t lower_any(Lowering& l, const Op& any) {
    const int64_t before = l.builder.scratch.used_bytes;
    std::visit([&](const auto& op) { lower(l, op); }, any);
    return l.builder.scratch.used_bytes - before + kCacheLineBytes;
}

void measure_ops(Gpu& gpu, std::span<const Op> ops, HomeNeeds* needs) {
    Lowering l = {gpu, Mode::measure};
    for (const Op& op : ops) l.needs.scratch_bytes = std::max(l.needs.scratch_bytes, lower_any(l, op));
    add_needs(*needs, l.needs);
}

Status keep_weights(Gpu& gpu, std::span<const Op> ops) {
    Lowering l = {gpu, Mode::keep};
    for (const Op& op : ops) lower_any(l, op);
    return l.status;
}

// Ops take scratch in turn, so that they can run side by side, and start over when it runs out. Short
// passes start over early, to stay within the cache.
Status launch_ops(Gpu& gpu, std::span<const Op> ops) {
    constexpr int64_t kShortScratchBytes = 16 << 20;
    const Arena empty = {gpu.work.scratch.data(), std::ssize(gpu.work.scratch)};
    const int64_t turn_bytes =
        std::min(empty.capacity_bytes, gpu.home.pass.is_short ? kShortScratchBytes : INT64_MAX);
    Lowering l = {gpu, Mode::run, {&gpu.schedule, empty}}, trial = {gpu, Mode::rehearse};
    for (const Op& op : ops) {
        if (l.builder.scratch.used_bytes + lower_any(trial, op) > turn_bytes)
            l.builder = {&gpu.schedule, empty};
        lower_any(l, op);
    }
    if (!l.status.ok()) gpu.schedule = {};
    TRY(l.status);
    return checked(launch_all(gpu.schedule, gpu.bus.queue, gpu.home.pass.rows), "launching a kernel");
}

}  // namespace spillway
