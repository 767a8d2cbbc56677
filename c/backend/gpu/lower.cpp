// The tasks of row ops and matmuls, and of whole lists of ops.
#include "backend/gpu/lowering.h"

namespace spillway {

// ---- Row ops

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

static void lower(Lowering& l, const EmbedOp& op) {
    add(l, EmbedOp{out(l, op.y), uploaded(l, op.table), op.scale});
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
    const StagingNormOp placed_op = {{out(l, op.y), in(l, op.x), op.width, uploaded(l, op.gain), op.eps}};
    add(l, op.y.rows, placed_op);
    if (op.width % 8 == 0 && op.y.rows > 0) offer_to_stage(builder_for(l, op.y), placed_op.norm.y, placed_op);
}

static void lower(Lowering& l, const LayerNormOp& op) {
    add(l, LayerNormOp{out(l, op.y), in(l, op.x), uploaded(l, op.gain), uploaded(l, op.bias), op.eps});
}

static void lower(Lowering& l, const CopyHeadTailsOp& op) {
    add(l, CopyHeadTailsOp{out(l, op.y), in(l, op.x), op.heads, op.width});
}

static void lower(Lowering& l, const MixResidualsOp& op) {
    add(l, MixResidualsOp{out(l, op.y), in(l, op.bank), in(l, op.x), uploaded(l, op.gain),
                          uploaded(l, op.query), op.eps});
}

static void lower(Lowering& l, const ReadStreamsOp& op) {
    add(l, ReadStreamsOp{out(l, op.y), in(l, op.streams), out(l, op.mix), uploaded(l, op.base),
                         uploaded(l, op.scale), op.sinkhorn_rounds, op.eps, op.norm_eps});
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
static bool attention_rotates(Lowering& l, const RopeOp& op) {
    Builder::Producer* producer = producer_of(l.builder, op.x);
    auto* a = producer ? std::get_if<Attention>(&producer->arguments) : nullptr;
    const Rotation& r = op.rotation;
    if (!a || !a->rotation.frequencies.empty() || !r.interleaved || r.first_col % 2 != 0 ||
        r.head_cols != a->value_cols || is_touched(l.gpu.schedule, producer->task + 1, op.x, true))
        return false;
    a->rotation = r;
    a->backwards = op.backwards;
    return amend_launch(l.gpu.schedule, producer->task, {}, merge_chunks(*a));
}

static void lower(Lowering& l, const RopeOp& op) {
    allow_split(l, op.x.cols, op.rotation.head_cols);
    const RopeOp placed_op = {out(l, op.x), uploaded(l, op.rotation), op.backwards};
    add(l, attention_rotates(l, placed_op) ? 0 : op.x.rows, placed_op);
}

static void lower(Lowering& l, const AppendOp& op) {
    add(l, op.x.rows, AppendOp{in(l, op.x), use(l, op.cache, true)});
}

static void lower(Lowering& l, const RememberOp& op) {
    allow_split(l, op.recent.x.cols);
    use_state(l, &LayerNeeds::first_fixed_byte, op.recent.ring.offset_bytes, true);
    add(l, op.recent.x.rows, RememberOp{{in(l, op.recent.x), op.recent.ring}});
}

static void lower(Lowering& l, const PreviousOp& op) { add(l, PreviousOp{out(l, op.y), in(l, op.recent)}); }

static void lower(Lowering& l, const CompressOp& op) {
    add(l, op.values.x.rows,
        CompressOp{in(l, op.values), in(l, op.gates), uploaded(l, op.position_bias), uploaded(l, op.gain),
                   op.eps, uploaded(l, op.rotation), use(l, op.cache, true)});
}

static void lower(Lowering& l, const ShortConvOp& op) {
    allow_split(l, op.y.cols);
    add(l, ShortConvOp{out(l, op.y), in(l, op.input), uploaded(l, op.taps)});
}

static void lower(Lowering& l, const RouteOp& op) {
    const int64_t top_k = op.routing.top_k, pairs = op.logits.rows * top_k;
    const uint8_t* table =
        uploaded(l, std::span(op.table, op.table ? size_t(op.vocab * top_k) * sizeof(int64_t) : 0));
    add(l, op.logits.rows,
        RouteOp{use(l, op.ids, pairs, true), use(l, op.weights, pairs, true), in(l, op.logits),
                uploaded(l, op.bias), op.routing, table, op.vocab});
}

// ---- Gemm

static void lower(Lowering& l, MatmulOp op) {
    op.x = placed(l, op.x);
    for (int i = 0; i < op.matrices; i++) {
        op.y[i] = placed(l, op.y[i]);
        op.w[i] = uploaded(l, op.w[i]);
    }
    if (op.x.rows > 0) add_matmul(builder_for(l, op.x), op);
}

// The ops that share a matrix between them each count their own rows of it.
static void lower(Lowering& l, HeadMatmulOp op) {
    op.x = placed(l, op.x);
    op.y = placed(l, op.y);
    op.w = uploaded(l, op.w);
    l.needs.weight_bytes -= slot_bytes(op.w) * (op.w.rows - op.heads * op.rows) / op.w.rows;
    if (op.x.rows > 0) add_head_matmul(builder_for(l, op.x), op);
}

static void lower(Lowering& l, ExpertsOp op) {
    const int64_t bytes = slot_bytes(op.experts[0]);
    const uint8_t* slots = uploaded(l, op.experts.data(), std::ssize(op.experts) * bytes, [&](uint8_t* to) {
        for (const Expert& e : op.experts)
            TRY(upload(l.gpu.bus, std::exchange(to, to + bytes), {e.gate, e.up, e.down}));
        return Status{};
    });
    op.x = placed(l, op.x);
    op.y = placed(l, op.y);
    op.ids = in_arena(l, op.ids);
    op.weights = in_arena(l, op.weights);
    if (op.x.rows > 0) add_experts(builder_for(l, op.x), op, slots, &l.gpu.bus.words->damaged_layer);
}

// ---- Lists

// Returns the scratch that the op took.
static int64_t lower_any(Lowering& l, const Op& any) {
    const int64_t before = l.builder.scratch.used_bytes;
    std::visit([&](const auto& op) { lower(l, op); }, any);
    return l.builder.scratch.used_bytes - before + kCacheLineBytes;
}

void measure_ops(Gpu& gpu, std::span<const Op> ops, LayerNeeds* needs) {
    Lowering l = {gpu, Mode::measure};
    for (const Op& op : ops) l.needs.scratch_bytes = std::max(l.needs.scratch_bytes, lower_any(l, op));
    add_needs(*needs, l.needs);
}

Status upload_weights(Gpu& gpu, std::span<const Op> ops) {
    Lowering l = {gpu, Mode::upload};
    for (const Op& op : ops) lower_any(l, op);
    return l.status;
}

// Ops take scratch in turn, so that they can run side by side, and start over when it runs out. Short
// passes start over early, to stay within the cache.
Status launch_ops(Gpu& gpu, std::span<const Op> ops) {
    constexpr int64_t kShortScratchBytes = 16 << 20;
    const Arena empty = {gpu.work.scratch.data(), std::ssize(gpu.work.scratch)};
    const int64_t reuse_bytes =
        std::min(empty.capacity_bytes, gpu.layers.pass.is_short ? kShortScratchBytes : INT64_MAX);
    Lowering l = {gpu, Mode::run, {&gpu.schedule, empty}}, trial = {gpu, Mode::measure_pass};
    for (const Op& op : ops) {
        if (l.builder.scratch.used_bytes + lower_any(trial, op) > reuse_bytes)
            l.builder = {&gpu.schedule, empty};
        lower_any(l, op);
    }
    if (!l.status.ok()) gpu.schedule = {};
    TRY(l.status);
    return checked(launch_all(gpu.schedule, gpu.bus.queue, gpu.layers.pass.rows), "launching a kernel");
}

}  // namespace spillway
