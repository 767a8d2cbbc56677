#include "backend/gpu/multiply.h"

namespace spillway {

constexpr int64_t kFloatBytes = sizeof(float), kBf16Bytes = 2;
constexpr int kFloatTerms = 3;  // of BF16, which hold all 24 bits of a float

static Rows rows_of(const Tensor& t) { return {reinterpret_cast<uint8_t*>(t.data), t.stride * kFloatBytes}; }

static Rows take_rows(Builder& b, int64_t count, int64_t row_bytes) {
    const int64_t stride_bytes = round_up(row_bytes, 16);
    return {take_bytes(b.scratch, count * stride_bytes), stride_bytes};
}

static Staging staging_for(const Builder& b, const Weight& w, bool exact) {
    if constexpr (kHasNvidiaKernels)
        if (!exact || (b.many_tokens && w.format == Format::bf16)) return tensor_staging(w, b.many_tokens);
    return {};
}

static int tile_tokens_for(const Staging& staging, int64_t usual_tokens) {
    if constexpr (kHasNvidiaKernels)
        if (staging.lane_cols > 0) return tensor_tile_tokens(staging, usual_tokens);
    return kFewTileTokens;
}

static Launch gemm_launch(const Builder& b, const Gemm& p, const Staging& staging) {
    if constexpr (kHasNvidiaKernels)
        if (staging.lane_cols > 0) return staging.tiled ? tensor_gemm(p) : tensor_gemv(p);
    return float_gemm(p, b.many_tokens);
}

void offer_to_stage(Builder& b, const Tensor& y, const decltype(Builder::Producer::arguments)& arguments,
                    const Staging& input_staging) {
    if (b.schedule && !b.many_tokens)
        b.producers[b.offers++ % b.producers.size()] = {y, b.schedule->tasks.size() - 1, input_staging,
                                                        arguments};
}

Builder::Producer* producer_of(Builder& b, const Tensor& t) {
    for (Builder::Producer& p : b.producers)
        if (p.y.data && p.y.data == t.data && p.y.cols == t.cols && p.y.rows == t.rows &&
            !is_touched(*b.schedule, p.task + 1, t, false))
            return &p;
    return nullptr;
}

static bool producer_stages(Builder& b, const Tensor& x, const StagedResults& results, bool can_wait) {
    Builder::Producer* found = b.many_tokens ? nullptr : producer_of(b, x);
    if (!found || (can_wait && std::holds_alternative<StagingNormOp>(found->arguments))) return false;
    Builder::Producer producer = std::exchange(*found, {});
    std::visit([&](auto& arguments) { arguments.staged = results; }, producer.arguments);
    const Access written = access_of(results.rows, x.rows, true);
    if (const auto* norm = std::get_if<StagingNormOp>(&producer.arguments))
        return amend_row_op(*b.schedule, producer.task, written, *norm);
    const auto* p = std::get_if<Gemm>(&producer.arguments);
    return amend_launch(*b.schedule, producer.task, written,
                        p ? gemm_launch(b, *p, producer.input_staging)
                          : merge_chunks(std::get<Attention>(producer.arguments)));
}

// x as a matmul reads it. One that has to be routed first `can_wait`.
static Rows stage(Builder& b, const Tensor& x, const Staging& staging, int terms, bool can_wait = false) {
    if (staging.lane_cols == 0) return rows_of(x);
    for (const Builder::Staged& old : b.staged)
        if (b.schedule && old.x.data == x.data && old.x.cols == x.cols && old.x.rows == x.rows &&
            old.staging == staging && old.terms == terms && !is_touched(*b.schedule, old.task, x, false))
            return old.rows;
    const Rows rows = take_rows(b, x.rows, terms * x.cols * kBf16Bytes);
    if (!b.schedule) return rows;
    Footprint footprint = {.split_cols = b.many_tokens ? 0 : x.cols, .can_wait = can_wait && !b.many_tokens};
    note(footprint, x, false);
    note(footprint, access_of(rows, x.rows, true));
    b.staged[b.stagings++ % b.staged.size()] = {x, staging, terms, rows, b.schedule->tasks.size()};
    if (!producer_stages(b, x, {rows, staging}, can_wait))
        add_row_op(*b.schedule, footprint, x.rows, StageOp{rows, x, staging, terms});
    return rows;
}

static void add_gemm(Builder& b, Footprint footprint, const Gemm& p, const Staging& staging) {
    if (!b.schedule) return;
    for (const Matrix& m : std::span(p.matrices, p.matrix_count))
        footprint.weight_bytes += m.rows * code_bytes(p.format, p.cols) * p.heads;
    add_launch(*b.schedule, footprint, gemm_launch(b, p, staging));
}

static void add_matrix(Gemm& p, const Weight& w, const Rows& y) {
    p.format = w.format;
    p.cols = int(w.cols);
    p.matrices[p.matrix_count++] = {w.codes, w.scales, y, int(w.rows), int(w.phase)};
}

// Gives p its input, and tiles of consecutive tokens.
static void add_dense(Builder& b, Footprint& footprint, Gemm& p, const Tensor& x, const Staging& staging,
                      bool exact) {
    p.terms = exact ? kFloatTerms : 1;
    p.x = stage(b, x, staging, p.terms);
    p.x_head_bytes = x.cols / p.heads * (staging.lane_cols ? kBf16Bytes : kFloatBytes);
    p.tokens = int(x.rows);
    p.tile_tokens = tile_tokens_for(staging, x.rows);
    p.tiles = int(ceil_div(x.rows, p.tile_tokens));
    staging.lane_cols ? note(footprint, access_of(p.x, x.rows, false)) : note(footprint, x, false);
    add_gemm(b, footprint, p, staging);
}

void add_matmul(Builder& b, const MatmulOp& op) {
    Gemm p = {};
    Footprint footprint;
    for (int i = 0; i < op.matrices; i++) {
        add_matrix(p, op.w[i], rows_of(op.y[i]));
        note(footprint, op.y[i], true);
    }
    const Staging staging = staging_for(b, op.w[0], op.exact);
    add_dense(b, footprint, p, op.x, staging, op.exact);
    if (op.matrices == 1) offer_to_stage(b, op.y[0], p, staging);
}

static Launch transposed_launch(const Builder& b, const HeadMatmulOp& op) {
    if constexpr (kHasNvidiaKernels)
        if (b.many_tokens && !op.exact && tensor_cores_can_transpose(op)) return tensor_transposed_gemm(op);
    return transposed_gemm(op, b.many_tokens);
}

void add_head_matmul(Builder& b, const HeadMatmulOp& op) {
    Footprint footprint;
    note(footprint, op.y, true);
    if (op.transposed) {
        note(footprint, op.x, false);
        if (b.schedule) add_launch(*b.schedule, footprint, transposed_launch(b, op));
        return;
    }
    Gemm p = {};
    add_matrix(p, weight_rows(op.w, op.first_row, op.rows), rows_of(op.y));
    p.heads = int(op.heads);
    p.head_rows = int(op.w.rows / op.heads);
    p.y_head_bytes = op.y.cols / op.heads * kFloatBytes;
    const bool uses_whole_slices = op.x.cols == op.heads * op.w.cols;
    const Staging staging = uses_whole_slices && !op.exact ? staging_for(b, op.w, false) : Staging{};
    add_dense(b, footprint, p, op.x, staging, false);
    if (op.y.cols == op.heads * op.rows) offer_to_stage(b, op.y, p, staging);
}

bool uses_tensor_cores(const Builder& b, const Expert& e, bool exact) {
    return !exact && staging_for(b, e.gate, false).lane_cols > 0 &&
           staging_for(b, e.down, false).lane_cols > 0;
}

int expert_tile_tokens(const Builder& b, const Expert& e, bool exact, int64_t usual_tokens) {
    if (!uses_tensor_cores(b, e, exact)) return kFewTileTokens;
    return std::min(tile_tokens_for(staging_for(b, e.gate, false), usual_tokens),
                    tile_tokens_for(staging_for(b, e.down, false), usual_tokens));
}

ExpertWork begin_experts(Builder& b, const Tensor& x, const Expert& expert, Activation activation, bool exact,
                         int tile_tokens, Tensor outputs, bool awaits_router) {
    ExpertWork work = {.expert = expert,
                       .activation = activation,
                       .tile_tokens = tile_tokens,
                       .tokens = x.rows,
                       .pairs = outputs.rows};
    const bool staged = uses_tensor_cores(b, expert, exact);
    if (staged) {
        work.input_staging = staging_for(b, expert.gate, false);
        work.hidden_staging = staging_for(b, expert.down, false);
    }
    work.x = stage(b, x, work.input_staging, 1, awaits_router);
    work.hidden = take_rows(b, work.pairs, expert.gate.rows * (staged ? kBf16Bytes : kFloatBytes));
    work.outputs = outputs.data ? outputs : take_tensor(b.scratch, work.pairs, x.cols);
    return work;
}

void add_expert_gemms(Builder& b, const ExpertWork& work, ExpertTiles tiles, const Access& tables,
                      int64_t tile_count, int64_t largest_count) {
    const auto add = [&](Gemm p, const Access& x, const Access& y, const Staging& staging) {
        p.tokens = int(largest_count);
        p.tile_tokens = work.tile_tokens;
        p.tiles = int(tile_count);
        Footprint footprint;
        for (const Access& access : {x, y, tables}) note(footprint, access);
        add_gemm(b, footprint, p, staging);
    };
    Gemm up = {.x = work.x,
               .gated = true,
               .activation = work.activation,

               .experts = tiles};
    up.experts.are_fresh = (tiles.tiles || tiles.ids) && !tiles.are_carried;
    if (work.hidden_staging.lane_cols > 0) up.staged = {work.hidden, work.hidden_staging};
    for (const Weight& w : {work.expert.gate, work.expert.up})
        add_matrix(up, w, up.staged.rows.data ? Rows{} : work.hidden);
    add(up, access_of(work.x, work.tokens, false), access_of(work.hidden, work.pairs, true),
        work.input_staging);

    Gemm down = {.x = work.hidden, .experts = tiles};
    down.experts.token_of = nullptr;
    add_matrix(down, work.expert.down, rows_of(work.outputs));
    add(down, access_of(work.hidden, work.pairs, false), access_of(rows_of(work.outputs), work.pairs, true),
        work.hidden_staging);
}

Rows take_prepared_rows(Builder& b, int64_t count, int64_t cols) {
    return take_rows(b, count, cols * kFloatBytes);
}

void add_ordered_experts(Builder& b, const OrderedWork& work, const Tensor& outputs, const Tile* tiles,
                         int64_t tile_count, int64_t largest_count) {
    const auto add = [&](const OrderedGemm& gemm) {
        Footprint footprint;
        note(footprint, access_of(gemm.x, outputs.rows / gemm.pairs_per_input, false));
        note(footprint, access_of(gemm.y, outputs.rows, true));
        note(footprint, access_of(tiles, tile_count * int64_t(sizeof(Tile)), false));
        add_launch(*b.schedule, footprint, ordered_gemm(gemm, tile_count, largest_count));
    };
    const Expert& e = work.expert;
    const ExpertArithmetic& arithmetic = work.arithmetic;
    add({{},
         e.gate,
         e.up,
         arithmetic.up,
         arithmetic.down,
         work.activation,
         work.x,
         work.hidden,
         work.pairs_per_input,
         tiles});
    add({{}, e.down, {}, arithmetic.down, {}, {}, work.hidden, rows_of(outputs), 1, tiles});
}

void add_expert_sum(Builder& b, const SumOp& op, const Access& tables) {
    Footprint footprint = {.split_cols = b.many_tokens ? 0 : op.y.cols};
    note(footprint, op.y, true);
    note(footprint, op.outputs, false, false);
    note(footprint, tables);
    if (op.start)
        note(footprint, {const_cast<float*>(op.start), op.y.rows, op.y.cols, op.start_stride}, false);
    for (const void* choice : {static_cast<const void*>(op.weights), static_cast<const void*>(op.ids)})
        if (choice) note(footprint, access_of(choice, op.y.rows * op.top_k * kFloatBytes, false));
    if (b.schedule) add_row_op(*b.schedule, footprint, op.y.rows, op);
}

void add_experts(Builder& b, const ExpertsOp& op, int32_t* damaged_layer) {
    const uint8_t* slots = op.slots;
    const int64_t pairs = op.x.rows * op.top_k, experts = std::ssize(op.experts);
    const Expert& first = op.experts[0];
    const int tile_tokens = expert_tile_tokens(b, first, op.exact, pairs / experts);
    const ExpertWork work =
        begin_experts(b, op.x, in_slot(first, op.ids ? nullptr : slots), op.activation, op.exact, tile_tokens,
                      op.ids ? Tensor{nullptr, pairs} : op.y, op.ids != nullptr);
    if (!op.ids) return add_expert_gemms(b, work, {}, {}, ceil_div(pairs, tile_tokens), pairs);

    SumOp sum = {op.y,          work.outputs, nullptr,       op.weights,
                 int(op.top_k), op.ids,       damaged_layer, int32_t(op.layer)};
    Access tables = access_of(op.ids, pairs * kFloatBytes, false);
    if (op.x.rows == 1) {
        add_expert_gemms(b, work, {.ids = op.ids, .slots = slots, .slot_bytes = slot_bytes(first)}, tables,
                         pairs, 1);
    } else {
        const int64_t tiles = std::min(pairs, experts + pairs / tile_tokens);
        const PairTables t = take_pair_tables(b.scratch, tiles, pairs);
        Footprint footprint;
        note(footprint, tables);
        tables = access_of(
            t.tiles, reinterpret_cast<uint8_t*>(t.number_of + pairs) - reinterpret_cast<uint8_t*>(t.tiles),
            true);
        note(footprint, tables);
        const Grouping grouping = {{},           op.ids,  int(pairs),        int(op.top_k),
                                   int(experts), slots,   slot_bytes(first), tile_tokens,
                                   int(tiles),   t.tiles, t.token_of,        t.number_of};
        if (b.schedule) add_launch(*b.schedule, footprint, group_pairs(grouping));
        tables.writes = false;
        add_expert_gemms(b, work, {t.tiles, t.token_of}, tables, tiles, pairs);
        sum.number_of = t.number_of;
    }
    add_expert_sum(b, sum, tables);
}

}  // namespace spillway
