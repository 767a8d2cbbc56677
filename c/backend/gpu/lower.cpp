// The tasks of row ops and matmuls, and of whole segments.
#include "backend/gpu/lowering.h"

namespace spillway {

// The memory that an op touches. Sequence state is given made-up addresses above all real ones. Its rows
// count as independent only if each row is a span of its own.
Footprint footprint_of(const Lowering& l, const Operands& operands) {
    Footprint footprint;
    for (const Values& values : operands.values) {
        const bool is_list = values.stride_bytes == 0, writes = values.use == Use::write;
        const bool by_row =
            values.use == Use::look_back ? l.batch.has_single_rows : values.use != Use::gather && !is_list;
        const Access access = {
            reinterpret_cast<uintptr_t>(address_of(values)),  values.rows, values.row_bytes,
            is_list ? values.row_bytes : values.stride_bytes, writes,      by_row};
        footprint.aligned &= is_list || is_aligned(access);
        note(footprint, access);
    }
    for (const StateUse& state : operands.state) {
        const uintptr_t space = uintptr_t(state.is_paged ? 1 : 2) << 60;
        note(footprint,
             {space + uintptr_t(state.offset_bytes), 1, 1, 1, state.writes, l.batch.has_single_rows});
    }
    for (const Vector* vector : operands.vectors) footprint.vectors[footprint.vector_count++] = *vector;
    return footprint;
}

// ---- Row ops

static void add(Lowering& l, const Footprint& footprint, int64_t rows, const RowOp& op) {
    if (l.runs() && rows > 0) add_row_op(*l.builder.schedule, footprint, rows, op);
}

// For an op that treats each run of `unit_cols` of its `cols` columns alone.
template <class SomeOp>
static Footprint splittable(const Lowering& l, const SomeOp& op, int64_t cols, int64_t unit_cols = 1) {
    Footprint footprint = footprint_of(l, op);
    if (l.batch.is_short && kPartCols % unit_cols == 0) footprint.split_cols = cols;
    return footprint;
}

static void lower(Lowering& l, const EmbedOp& op) {
    if (!is_quant(op.table.format))
        return add(l, footprint_of(l, op), op.y.rows, EmbedRow{on_gpu(op.y), on_gpu(op.table), op.scale});
    if (!l.runs() || op.y.rows == 0) return;
    QuantRowSums p = row_sums_of(l.builder, op.y, op.table);
    p.batch = l.batch.rows;
    p.embedding_scale = op.scale;
    add_launch(*l.builder.schedule, footprint_of(l, op), quant_row_sums(p));
}

static void lower(Lowering&, const LookupOp&) { assert(!"only the host reads n-gram tables"); }

static void lower(Lowering& l, const PickOutputsOp& op) {
    add(l, footprint_of(l, op), op.y.rows, PickOutputsRow{on_gpu(op.y), on_gpu(op.x)});
}

void lower(Lowering& l, const ScaleOp& op) {
    add(l, splittable(l, op, op.y.cols), op.y.rows, ScaleRow{on_gpu(op.y), on_gpu(op.x), op.scale, op.add});
}

// For an operand whose values are loaded one by one, so that its width does not count as unaligned.
static Tensor in_whole_fours(const Tensor& t) { return columns(t, 0, round_up(t.cols, 4)); }

static void lower(Lowering& l, const GateOp& op) {
    const bool gates_itself = op.gate.data == op.y.data && op.gate.cols == op.y.cols && !op.is_silu;
    if (gates_itself && producer_applies_silu(l.builder, op.y)) return;
    const int64_t head_cols = op.y.cols / op.heads;
    const int64_t skipped_cols = std::max<int64_t>(op.gate.cols / op.heads - head_cols, 0);
    const GateOp touched = {op.y, op.gate.cols == 1 ? in_whole_fours(op.gate) : op.gate};
    Footprint footprint = splittable(l, touched, skipped_cols == 0 ? op.y.cols : 0);
    footprint.aligned &= head_cols % 4 == 0 && skipped_cols % 4 == 0;
    add(l, footprint, op.y.rows,
        GateRow{on_gpu(op.y), on_gpu(op.gate), int(head_cols), int(skipped_cols), op.is_silu});
}

void lower(Lowering& l, const RmsNormOp& op) {
    if (!l.runs()) return;
    const int64_t x_step = op.x.cols / (op.y.cols / op.width);
    Footprint footprint = splittable(l, op, x_step == op.width ? op.y.cols : 0, op.width);
    footprint.aligned &= op.width % 4 == 0 && x_step % 4 == 0;
    const RmsNormRow norm = {on_gpu(op.y),  on_gpu(op.x), on_gpu(op.gain),
                             int(op.width), int(x_step),  std::ssize(op.gain) > op.width ? int(op.width) : 0,
                             op.eps};
    add(l, footprint, op.y.rows, norm);
    if (op.width % 8 == 0 && op.y.rows > 0) offer_to_stage(builder_for(l, op.y), op.y, norm);
}

static void lower(Lowering& l, const LayerNormOp& op) {
    add(l, footprint_of(l, op), op.y.rows,
        LayerNormRow{on_gpu(op.y), on_gpu(op.x), on_gpu(op.gain), on_gpu(op.bias), op.eps});
}

static void lower(Lowering& l, const CopyHeadTailsOp& op) {
    add(l, footprint_of(l, op), op.y.rows,
        CopyHeadTailsRow{on_gpu(op.y), on_gpu(op.x), int(op.heads), int(op.width)});
}

static void lower(Lowering& l, const MixResidualsOp& op) {
    add(l, footprint_of(l, op), op.y.rows,
        MixResidualsRow{on_gpu(op.y), on_gpu(op.bank), on_gpu(op.x), on_gpu(op.gain), on_gpu(op.query),
                        op.eps});
}

static void lower(Lowering& l, const ReadStreamsOp& op) {
    const auto m = int(op.streams.cols / op.y.cols);
    if (l.runs() && op.mix.cols > kSmallRowThreads)
        l.builder.schedule->has_small_blocks = false;  // a thread for each
    add(l, footprint_of(l, op), op.y.rows,
        ReadStreamsRow{on_gpu(op.y), on_gpu(op.streams), on_gpu(op.mix), on_gpu(op.base), on_gpu(op.scale), m,
                       op.eps, op.norm_eps, op.post_scale, op.post_eps});
    if (op.mix.cols <= 2 * m) return;
    const int block_rows = l.batch.is_short || m > kUsualStreams ? 1 : 32;
    Footprint balancing = {.can_wait = l.batch.is_short};
    note(balancing, op.mix, true, block_rows == 1);
    add(l, balancing, ceil_div(op.y.rows, block_rows),
        BalanceRow{on_gpu(op.mix), m, int(op.sinkhorn_rounds), op.eps, block_rows});
}

static void lower(Lowering& l, const WriteStreamsOp& op) {
    add(l, splittable(l, op, op.x.cols), op.x.rows,
        WriteStreamsRow{on_gpu(op.streams), on_gpu(op.x), on_gpu(op.mix), int(op.streams.cols / op.x.cols)});
}

static void lower(Lowering& l, const SumStreamsOp& op) {
    add(l, splittable(l, op, op.y.cols), op.y.rows,
        SumStreamsRow{on_gpu(op.y), on_gpu(op.streams), on_gpu(op.weights),
                      int(op.streams.cols / op.y.cols)});
}

static void lower(Lowering& l, const GateStreamsOp& op) {
    add(l, footprint_of(l, op), op.y.rows,
        GateStreamsRow{on_gpu(op.y), on_gpu(op.streams), on_gpu(op.keys), on_gpu(op.value),
                       on_gpu(op.stream_gain), on_gpu(op.key_gain), op.eps, op.add});
}

static void lower(Lowering& l, const AppendOp& op) {
    add(l, footprint_of(l, op), op.x.rows, AppendRow{on_gpu(op.x), on_gpu(op.cache)});
}

static void lower(Lowering& l, const RememberOp& op) {
    add(l, splittable(l, op, op.recent.x.cols), op.recent.x.rows, RememberRow{on_gpu(op.recent)});
}

static void lower(Lowering& l, const PreviousOp& op) {
    add(l, footprint_of(l, op), op.y.rows, PreviousRow{on_gpu(op.y), on_gpu(op.recent)});
}

static void lower(Lowering& l, const CompressOp& op) {
    add(l, footprint_of(l, op), op.values.x.rows,
        CompressRow{on_gpu(op.values), on_gpu(op.gates), on_gpu(op.position_bias), on_gpu(op.gain), op.eps,
                    on_gpu(op.rotation), on_gpu(op.cache), on_gpu(op.y), op.is_pooled});
}

static void lower(Lowering& l, const ShortConvOp& op) {
    add(l, splittable(l, op, op.y.cols), op.y.rows,
        ShortConvRow{on_gpu(op.y), on_gpu(op.input), on_gpu(op.taps), int(std::ssize(op.taps) / op.y.cols),
                     int(op.dilation)});
}

static void lower(Lowering& l, const RouteOp& op) {
    const Routing& r = op.routing;
    add(l, footprint_of(l, op), op.logits.rows,
        RouteRow{op.ids, op.weights, on_gpu(op.logits), on_gpu(op.bias), Longs(op.table), r.scoring,
                 int(r.top_k), int(r.groups), int(r.kept_groups), r.normalize, r.scale});
}

void add_rope(Lowering& l, const RopeOp& op, bool backwards) {
    add(l, splittable(l, op, op.x.cols, op.rotation.head_cols), op.x.rows,
        RopeRow{on_gpu(op.x), on_gpu(op.rotation), backwards});
}

static void lower(Lowering& l, const RopeOp& op) { add_rope(l, op, false); }

// ---- Matmuls

static void lower(Lowering& l, const MatmulOp& op) {
    if (op.x.rows > 0) add_matmul(builder_for(l, op.x), op);
}

static void lower(Lowering& l, const HeadMatmulOp& op) {
    if (op.x.rows > 0) add_head_matmul(builder_for(l, op.x), op);
}

// ---- Segments

// Ops take scratch in turn, so that they can run side by side, and start over when it runs out. Short passes
// start over at this size, to stay within the cache.
constexpr int64_t kShortScratchBytes = 16 << 20;

// Returns the scratch that the op took.
static int64_t lower_any(Lowering& l, const Op& any) {
    const int64_t before = l.builder.scratch.used_bytes;
    std::visit([&](const auto& op) { lower(l, op); }, any);
    return l.builder.scratch.used_bytes - before + kCacheLineBytes;
}

int64_t measure_scratch(std::span<const Op> ops) {
    const BatchView any_batch = {};
    int64_t bytes = kShortScratchBytes;
    for (const FastKernels declined : {FastKernels{}, FastKernels{.matmul = true}}) {
        for (const bool many_tokens : {false, true}) {
            Lowering l = {.batch = any_batch,
                          .builder = {.many_tokens = many_tokens, .choice = {.declined = declined}},
                          .is_worst_case = true};
            for (const Op& op : ops) bytes = std::max(bytes, lower_any(l, op));
        }
    }
    return bytes;
}

Status launch_segment(Gpu& gpu, const Segment& segment) {
    const BatchView& batch = gpu.pass.batches[segment.batch];
    const Bytes scratch = gpu.pass.memory.scratch;
    const Builder empty = {&gpu.schedule, {scratch.data(), std::ssize(scratch)}, false, gpu.choice};
    const int64_t reuse_bytes = batch.is_short ? kShortScratchBytes : std::ssize(scratch);
    gpu.bus.has_long_work |= !batch.is_short;
    gpu.schedule.has_small_blocks = !batch.is_short;
    Lowering l = {batch, empty, &gpu.bus}, trial = {batch, {.choice = gpu.choice}};
    for (const Op& op : segment.ops) {
        const int64_t bytes = lower_any(trial, op);
        if (l.builder.scratch.used_bytes + bytes > reuse_bytes) {
            l.builder.scratch = empty.scratch;
            l.builder.staged = {};
        }
        lower_any(l, op);
    }
    return launch_all(gpu.schedule, *gpu.driver, {batch.rows, size_t(batch.tokens)});
}

}  // namespace spillway
