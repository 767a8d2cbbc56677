#include "backend/gpu/multiply.h"

namespace spillway {

constexpr int64_t kFloatBytes = sizeof(float), kHalfBytes = 2;
constexpr int kFloatTerms = 3;  // of BF16, which hold all 24 bits of a float

// Packed dot products: a row is one chunk, shared by 16 threads.
constexpr Arithmetic kPackedDots = {Terms::integer_groups, false, 16, kMaxWidth};

static Rows rows_of(const Tensor& t) { return {reinterpret_cast<uint8_t*>(t.data), t.stride * kFloatBytes}; }

static Rows take_rows(Builder& b, int64_t count, int64_t cols, const Staging& staging, int terms = 1) {
    const int64_t row_bytes = staging.form == kAsBf16   ? terms * cols * kHalfBytes
                              : staging.form == kAsF16  ? cols * kHalfBytes + kUnitBytes
                              : staging.form == kAsFp8  ? cols + kUnitBytes
                              : staging.form == kAsInt8 ? cols + cols / kGroupCols * kFloatBytes
                                                        : round_up(cols, 8) * kFloatBytes;
    const int64_t stride_bytes = round_up(row_bytes, 16);
    return {take_bytes(b.scratch, count * stride_bytes), stride_bytes};
}

static bool operator==(const Staging& a, const Staging& b) { return memcmp(&a, &b, sizeof a) == 0; }

// ---- Choosing a kernel. The form in which the inputs are staged determines it.

// Packed dot products have a block for each 32 rows, so they need a matrix that `is_tall`.
static Staging staging_for(const Builder& b, const Weight& w, bool exact, [[maybe_unused]] bool is_tall) {
    if (b.choice.declined.matmul) return {};
    if (is_quant(w.format)) {
        const bool takes_tiles = b.many_tokens && w.cols % kQuantTileCols == 0;
        return {exact ? kAsFloats : takes_tiles ? kAsF16 : b.many_tokens ? kAsFloats : kAsInt8};
    }
    if constexpr (kHasNvidiaKernels) {
        return !exact || (b.many_tokens && w.format == kBf16) ? tensor_staging(w, b.many_tokens) : Staging{};
    } else {
        if (exact) return {};
        if (b.many_tokens) return {fragments_can_multiply(w) ? kAsF16 : kAsFloats};
        const bool takes_dots = is_tall && has_integer_groups(w.format) && w.cols % kGroupCols == 0;
        return takes_dots ? Staging{kAsInt8, has_nibbles(w.format)} : Staging{};
    }
}

// FP8 and MXFP4 weights were trained against FP8 inputs, which the tensor cores take twice as fast. The rows
// of a small matrix would gain less than their staging costs.
static Staging in_fp8_if_it_pays(const Builder& b, Staging staging, const Weight& w, int64_t rows) {
    constexpr int64_t kLeastRows = 256, kLeastCols = 1024;
    if (staging.tiled && b.choice.cores.has_fp8 && (w.format == kFp8 || w.format == kMxfp4) &&
        rows >= kLeastRows && w.cols >= kLeastCols)
        staging.form = kAsFp8;
    return staging;
}

static int tile_tokens_for(const Builder& b, const Staging& staging, Format format, int64_t tokens,
                           [[maybe_unused]] int64_t rows) {
    if constexpr (kHasNvidiaKernels) {
        if (staging.tiled) return gemm_tile_tokens(tokens, rows, b.choice.cores.multiprocessors);
        if (staging.form == kAsBf16) return gemv_tile_tokens(format, tokens);
    }
    if (staging.form == kAsF16)
        return tokens > kSmallTileTokens && b.choice.shared_bytes >= kAmpleSharedBytes ? kLargeTileTokens
                                                                                       : kSmallTileTokens;
    return staging.form == kAsInt8 ? ordered_tile_tokens(format, tokens) : kFewTileTokens;
}

static Launch gemm_launch(const Builder& b, const Gemm& p, const Staging& staging) {
    if (is_quant(p.shape.format))
        return staging.form == kAsF16 ? quant_tile_gemm(p) : quant_gemv(p, staging.form == kAsInt8, false);
    if constexpr (kHasNvidiaKernels) {
        if (staging.form == kAsFp8) return tensor_gemm_fp8(p, b.choice.cores);
        if (staging.tiled) return tensor_gemm(p, b.choice.cores);
        if (staging.form == kAsBf16) return tensor_gemv(p);
    } else {
        if (staging.form == kAsF16) return tile_gemm(p);
    }
    return staging.form == kAsInt8 ? ordered_gemv(p, kPackedDots) : float_gemv(p, b.many_tokens);
}

// ---- Staging

void offer_to_stage(Builder& b, const Tensor& y, const decltype(Builder::Producer::arguments)& arguments,
                    const Staging& input_staging) {
    if (b.schedule && (!b.many_tokens || std::holds_alternative<Attention>(arguments)))
        b.producers[b.offers++ % b.producers.size()] = {y, b.schedule->tasks.size() - 1, input_staging,
                                                        arguments};
}

// The producer that wrote exactly t, if nothing has changed t since; otherwise null.
static Builder::Producer* producer_of(Builder& b, const Tensor& t) {
    for (Builder::Producer& p : b.producers)
        if (p.y.data && p.y.data == t.data && p.y.cols == t.cols && p.y.rows == t.rows &&
            !is_touched(*b.schedule, p.task + 1, t, false))
            return &p;
    return nullptr;
}

static Launch attention_launch([[maybe_unused]] const Builder& b, const Attention& a) {
    if constexpr (kHasNvidiaKernels)
        if (!a.partials) return tensor_attention(a, b.choice.cores);
    return merge_chunks(a);
}

// How a matmul uses its input.
struct InputUse {
    int terms = 1;
    bool can_wait = false;  // it has to be routed first
    bool is_last = false;   // nothing reads it afterwards
};

static bool producer_stages(Builder& b, const Tensor& x, const StagedResults& results, const InputUse& use) {
    const Staging& staging = results.staging;
    Builder::Producer* found = staging.form == kAsBf16 && use.terms == 1 ? producer_of(b, x) : nullptr;
    if (!found || (use.can_wait && std::holds_alternative<RmsNormRow>(found->arguments))) return false;
    auto* attention = std::get_if<Attention>(&found->arguments);
    if (staging.tiled != (attention && !attention->partials) ||
        (staging.tiled && staging.lane_cols != 8 && staging.lane_cols != 16))
        return false;
    if (attention && use.is_last && !is_touched(*b.schedule, found->task + 1, x, true))
        attention->y.data = nullptr;
    Builder::Producer producer = std::exchange(*found, {});
    std::visit([&](auto& arguments) { arguments.staged = results; }, producer.arguments);
    const Access written = access_of(results.rows, x.rows, true);
    if (const auto* norm = std::get_if<RmsNormRow>(&producer.arguments))
        return amend_row_op(*b.schedule, producer.task, written, *norm);
    const auto* p = std::get_if<Gemm>(&producer.arguments);
    return amend_launch(*b.schedule, producer.task, written,
                        p ? gemm_launch(b, *p, producer.input_staging)
                          : attention_launch(b, std::get<Attention>(producer.arguments)));
}

bool producer_applies_silu(Builder& b, const Tensor& y) {
    Builder::Producer* found = producer_of(b, y);
    auto* p = found ? std::get_if<Gemm>(&found->arguments) : nullptr;
    if (!p || p->is_silu || is_touched(*b.schedule, found->task + 1, y, true)) return false;
    p->is_silu = true;
    return amend_launch(*b.schedule, found->task, {}, gemm_launch(b, *p, found->input_staging));
}

static void add_staging(Builder& b, const StagedResults& y, const Tensor& x, int terms, bool can_wait) {
    Footprint footprint = {.split_cols = b.many_tokens ? 0 : x.cols, .can_wait = can_wait && !b.many_tokens};
    note(footprint, x, false);
    note(footprint, access_of(y.rows, x.rows, true));
    if (has_unit(y.staging.form))
        add_row_op(*b.schedule, footprint, x.rows, UnitStageRow{y, on_gpu(x)});
    else
        add_row_op(*b.schedule, footprint, x.rows, StageRow{y, on_gpu(x), terms});
}

// x as a matmul reads it.
static Rows stage(Builder& b, const Tensor& x, const Staging& staging, const InputUse& use) {
    const int terms = use.terms;
    if (staging.form == kAsFloats) return rows_of(x);
    for (const Builder::Staged& old : b.staged)
        if (b.schedule && old.x.data == x.data && old.x.cols == x.cols && old.x.rows == x.rows &&
            old.staging == staging && old.terms == terms && !is_touched(*b.schedule, old.task, x, false))
            return old.rows;
    const Rows rows = take_rows(b, x.rows, x.cols, staging, terms);
    if (!b.schedule) return rows;
    b.staged[b.stagings++ % b.staged.size()] = {x, staging, terms, rows, b.schedule->tasks.size()};
    if (!producer_stages(b, x, {rows, staging}, use)) add_staging(b, {rows, staging}, x, terms, use.can_wait);
    return rows;
}

// ---- Matmuls

static void add_gemm(Builder& b, Footprint footprint, const Gemm& p, const Staging& staging) {
    if (!b.schedule) return;
    footprint.weight_bytes = rows_of(p) * p.shape.row_bytes * (p.experts.ids ? p.tiles : 1);
    add_launch(*b.schedule, footprint, gemm_launch(b, p, staging));
}

static Gemm plain_gemm(const Builder& b, const Rows& x = {}) {
    return {.terms = 1, .x = x, .heads = 1, .codebooks = b.choice.codebooks};
}

static void add_matrix(Gemm& p, const Weight& w, const Rows& y) {
    const GpuWeight converted = on_gpu(w);
    p.shape = converted.shape;
    p.matrices[p.matrix_count++] = {converted.first, y, int(w.rows), converted.phase, 0, w.tensor_scale};
}

// Of consecutive tokens.
static void set_tiles(const Builder& b, Gemm& p, const Staging& staging, int64_t tokens) {
    p.tokens = int(tokens);
    p.tile_tokens = tile_tokens_for(b, staging, p.shape.format, tokens, rows_of(p));
    p.tiles = int(ceil_div(tokens, p.tile_tokens));
}

// Gives p its input and its tiles.
static void add_dense(Builder& b, Footprint& footprint, Gemm& p, const Tensor& x, const Staging& staging,
                      const InputUse& use) {
    const bool is_staged = staging.form != kAsFloats;
    p.terms = use.terms;
    p.x = stage(b, x, staging, use);
    p.x_head_bytes = int(x.cols / p.heads *
                         (staging.form == kAsInt8 ? 1
                          : is_staged             ? kHalfBytes
                                                  : kFloatBytes));
    set_tiles(b, p, staging, x.rows);
    is_staged ? note(footprint, access_of(p.x, x.rows, false)) : note(footprint, x, false);
    add_gemm(b, footprint, p, staging);
}

// An exact matmul with few rows would keep few blocks busy for long. So with many tokens it is taken in
// parts, which are then added: parts of its columns, or the terms of its inputs. Returns whether it has added
// this matmul.
static bool add_in_parts([[maybe_unused]] Builder& b, [[maybe_unused]] const MatmulOp& op,
                         [[maybe_unused]] int matrix) {
    if constexpr (kHasNvidiaKernels) {
        constexpr int64_t kFewRows = 1024;
        const Weight& w = op.w[matrix];
        if (!b.many_tokens || b.choice.declined.matmul || w.rows > kFewRows) return false;
        const Staging staging = staging_for(b, w, op.exact, false);
        // Beside a larger matrix it takes a few more tiles, and spares a second read of x.
        const bool has_company = matrix > 0 && staging.tiled && !op.exact;
        const bool by_columns = !has_company && narrow_parts(w) > 0 && has_aligned_rows(on_gpu(op.x));
        if (!by_columns && !(op.exact && staging.tiled)) return false;
        const int count = by_columns ? narrow_parts(w) : kFloatTerms;
        const Tensor parts = take_tensor(b.scratch, op.x.rows * count, w.rows);
        Gemm p = plain_gemm(b, by_columns ? rows_of(op.x) : stage(b, op.x, staging, {kFloatTerms}));
        add_matrix(p, w, {rows_of(parts).data, count * parts.stride * kFloatBytes});
        p.heads = count;
        p.x_head_bytes = int(by_columns ? w.cols / count * kFloatBytes : w.cols * kHalfBytes);
        p.y_head_bytes = int(parts.stride * kFloatBytes);
        set_tiles(b, p, staging, op.x.rows);
        Footprint footprint;
        note(footprint, access_of(p.x, op.x.rows, false));
        note(footprint, parts, true);
        if (b.schedule)
            add_launch(*b.schedule, footprint, by_columns ? narrow_gemm(p) : gemm_launch(b, p, staging));
        add_expert_sum(b, {.y = on_gpu(op.y[matrix]), .outputs = on_gpu(parts), .top_k = count}, {});
        return true;
    }
    return false;
}

void add_matmul(Builder& b, const MatmulOp& op) {
    constexpr int64_t kTallRows = 4096;
    Gemm p = plain_gemm(b);
    Footprint footprint;
    Weight like_all = op.w[0];
    for (int i = 0; i < op.matrices; i++) {
        const bool is_added = add_in_parts(b, op, i);
        if (is_added) continue;
        add_matrix(p, op.w[i], rows_of(op.y[i]));
        note(footprint, op.y[i], true);
        like_all.phase |= op.w[i].phase;
    }
    if (p.matrix_count == 0) return;
    const Staging staging = in_fp8_if_it_pays(b, staging_for(b, like_all, op.exact, rows_of(p) >= kTallRows),
                                              like_all, rows_of(p));
    add_dense(b, footprint, p, op.x, staging,
              {op.exact ? kFloatTerms : 1, false, op.is_last_reader && p.matrix_count == op.matrices});
    offer_to_stage(b, op.y[0], p, staging);
}

QuantRowSums row_sums_of(const Builder& b, const Tensor& y, const Weight& w) {
    return {.y = on_gpu(y),
            .w = on_gpu(w),
            .codebooks = b.choice.codebooks,
            .tensor_scale = w.tensor_scale,
            .heads = 1,
            .rows = 1,
            .splits = 1};
}

static Launch transposed_quant_launch(const Builder& b, const HeadMatmulOp& op) {
    QuantRowSums p = row_sums_of(b, op.y, op.w);
    p.x = on_gpu(op.x);
    p.heads = int(op.heads);
    p.head_rows = int(op.w.rows / op.heads);
    p.first_row = int(op.first_row);
    p.rows = int(op.rows);
    p.splits = b.many_tokens ? 1 : kQuantSplits;
    return quant_row_sums(p);
}

static Launch transposed_launch(const Builder& b, const HeadMatmulOp& op) {
    if (is_quant(op.w.format)) return transposed_quant_launch(b, op);
    const TransposedGemm p = {{},
                              on_gpu(op.y),
                              on_gpu(op.x),
                              on_gpu(op.w),
                              int(op.heads),
                              int(op.w.rows / op.heads),
                              int(op.first_row),
                              int(op.rows)};
    if constexpr (kHasNvidiaKernels)
        if (b.many_tokens && !op.exact && !b.choice.declined.matmul && tensor_cores_can_transpose(p))
            return tensor_transposed_gemm(p);
    return transposed_gemm(p, b.many_tokens);
}

void add_head_matmul(Builder& b, const HeadMatmulOp& op) {
    Footprint footprint;
    note(footprint, op.y, true);
    if (op.transposed) {
        note(footprint, op.x, false);
        if (b.schedule) add_launch(*b.schedule, footprint, transposed_launch(b, op));
        return;
    }
    Gemm p = plain_gemm(b);
    Weight like_all = weight_rows(op.w, op.first_row, op.rows);
    add_matrix(p, like_all, rows_of(op.y));
    p.heads = int(op.heads);
    p.head_rows = int(op.w.rows / op.heads);
    p.y_head_bytes = int(op.y.cols / op.heads * kFloatBytes);
    like_all.phase |= p.head_rows;
    const bool uses_whole_slices = op.x.cols == op.heads * op.w.cols;
    const Staging staging =
        uses_whole_slices && !op.exact ? staging_for(b, like_all, false, false) : Staging{};
    add_dense(b, footprint, p, op.x, staging, {.is_last = op.is_last_reader});
    if (op.y.cols == op.heads * op.rows) offer_to_stage(b, op.y, p, staging);
}

// ---- Experts

struct ExpertStaging {
    Staging input, hidden;
};

// Both are staged, or neither. The hidden values have the largest outliers, and are never FP8.
static ExpertStaging staging_for(const Builder& b, const Expert& e, bool exact) {
    const ExpertStaging both = {staging_for(b, e.gate, false, true), staging_for(b, e.down, false, true)};
    if (exact || both.input.form != both.hidden.form) return {};
    return {in_fp8_if_it_pays(b, both.input, e.gate, e.gate.rows), both.hidden};
}

int expert_input_form(const Builder& b, const Expert& e, bool exact) {
    return staging_for(b, e, exact).input.form;
}

// Routed experts get more or fewer tokens than the mean, and a second tile reads the weights again.
int expert_tile_tokens(const Builder& b, const Expert& e, bool exact, int64_t pairs, int64_t experts) {
    const ExpertStaging staging = staging_for(b, e, exact);
    constexpr int64_t kManyPairs = 128;  // some experts then get three or more
    const int64_t tokens = std::max<int64_t>(pairs / experts + (experts > 1 ? pairs / experts / 3 : 0),
                                             pairs > kManyPairs ? 3 : 0);
    return std::min(tile_tokens_for(b, staging.input, e.gate.format, tokens, experts * 2 * e.gate.rows),
                    tile_tokens_for(b, staging.hidden, e.down.format, tokens, experts * e.down.rows));
}

ExpertWork begin_experts(Builder& b, const Tensor& x, const Expert& expert, Activation activation, bool exact,
                         int tile_tokens, Tensor outputs, bool awaits_router) {
    const ExpertStaging staging = staging_for(b, expert, exact);
    ExpertWork work = {.expert = expert,
                       .activation = activation,
                       .input_staging = staging.input,
                       .hidden_staging = staging.hidden,
                       .tile_tokens = tile_tokens,
                       .tokens = x.rows,
                       .pairs = outputs.rows};
    const int64_t hidden = expert.gate.rows;
    work.x = stage(b, x, staging.input, {.can_wait = awaits_router});
    work.hidden = take_rows(b, work.pairs, hidden, staging.hidden);
    if (staging.hidden.form == kAsF16)
        work.float_hidden = {take<float>(b.scratch, work.pairs * hidden), work.pairs, hidden, hidden};
    work.outputs = outputs.data ? outputs : take_tensor(b.scratch, work.pairs, x.cols);
    return work;
}

// An expert's two matmuls, without their tiles.
static Gemm gated_gemm(const Builder& b, const Expert& e, Activation activation, const Rows& x,
                       const Rows& y) {
    Gemm p = plain_gemm(b, x);
    p.gated = true;
    p.activation = activation;
    for (const Weight& w : {e.gate, e.up}) add_matrix(p, w, y);
    p.up_shape = std::exchange(p.shape, on_gpu(e.gate).shape);
    return p;
}

static Gemm down_gemm(const Builder& b, const Expert& e, const Rows& hidden, const Tensor& outputs) {
    Gemm p = plain_gemm(b, hidden);
    add_matrix(p, e.down, rows_of(outputs));
    return p;
}

void add_expert_gemms(Builder& b, const ExpertWork& work, const ExpertTiles& tiles, const Access& tables,
                      const TileRun& run) {
    if (!b.schedule) return;
    const auto add = [&](Gemm& p, const Access& x, const Access& y, const Staging& staging) {
        p.lists_experts = work.is_listed;
        p.tokens = int(run.largest_count);
        p.tile_tokens = work.tile_tokens;
        p.tiles = int(run.tiles);
        Footprint footprint;
        for (const Access& access : {x, y, tables}) note(footprint, access);
        add_gemm(b, footprint, p, staging);
    };
    const bool stages_later = work.hidden_staging.form == kAsF16;
    const bool stages_itself = !stages_later && work.hidden_staging.form != kAsFloats;
    const Rows results = stages_later ? rows_of(work.float_hidden) : work.hidden;
    Gemm up = gated_gemm(b, work.expert, work.activation, work.x, stages_itself ? Rows{} : results);
    up.experts = tiles;
    up.experts.are_fresh = (tiles.tiles || tiles.ids) && !tiles.are_carried;
    if (stages_itself) up.staged = {work.hidden, work.hidden_staging};
    add(up, access_of(work.x, work.tokens, false), access_of(results, work.pairs, true), work.input_staging);
    if (stages_later) {
        const Tensor& all = work.float_hidden;
        add_staging(
            b, {{row_of(work.hidden, int(run.first_pair)), work.hidden.stride_bytes}, work.hidden_staging},
            {row_of(all, run.first_pair), run.pairs, all.cols, all.stride}, 1, false);
    }

    Gemm down = down_gemm(b, work.expert, work.hidden, work.outputs);
    down.experts = tiles;
    down.experts.token_of = nullptr;
    down.experts.pairs_per_input = 1;
    add(down, access_of(work.hidden, work.pairs, false), access_of(rows_of(work.outputs), work.pairs, true),
        work.hidden_staging);
}

static StagedResults take_ordered_rows(Builder& b, int64_t count, const Weight& w,
                                       const Arithmetic& arithmetic) {
    const bool is_int8 = arithmetic.terms == Terms::integer_groups || arithmetic.terms == Terms::quant_groups;
    const int form = is_int8 ? kAsInt8 : arithmetic.rounds_to_bf16 ? kAsRoundedFloats : kAsFloats;
    const Staging staging = {form, has_nibbles(w.format)};
    return {take_rows(b, count, w.cols, staging), staging};
}

OrderedWork begin_ordered_experts(Builder& b, const Expert& expert, Activation activation,
                                  const ExpertArithmetic& arithmetic, int64_t pairs,
                                  int64_t pairs_per_input) {
    return {expert,
            activation,
            arithmetic,
            take_ordered_rows(b, pairs / pairs_per_input, expert.up, arithmetic.up),
            take_ordered_rows(b, pairs, expert.down, arithmetic.down),
            int(pairs_per_input)};
}

void add_ordered_experts(Builder& b, const OrderedWork& work, const Tensor& outputs, Tile* tiles,
                         int64_t tile_count, int64_t largest_count) {
    const auto add = [&](Gemm& p, int pairs_per_input, const Rows& y, const Arithmetic& arithmetic) {
        p.tokens = int(largest_count);
        p.tile_tokens = work.tile_tokens;
        p.tiles = int(tile_count);
        p.experts = {.tiles = tiles, .pairs_per_input = pairs_per_input, .are_fresh = p.gated};
        Footprint footprint;
        note(footprint, access_of(p.x, outputs.rows / pairs_per_input, false));
        note(footprint, access_of(y, outputs.rows, true));
        note(footprint, access_of(tiles, tile_count * int64_t(sizeof(Tile)), false));
        add_launch(*b.schedule, footprint,
                   is_quant(p.shape.format) ? quant_gemv(p, arithmetic.terms == Terms::quant_groups, true)
                                            : ordered_gemv(p, arithmetic));
    };
    Gemm up = gated_gemm(b, work.expert, work.activation, work.x.rows, {});
    up.staged = work.hidden;
    add(up, work.pairs_per_input, work.hidden.rows, work.arithmetic.up);
    Gemm down = down_gemm(b, work.expert, work.hidden.rows, outputs);
    add(down, 1, rows_of(outputs), work.arithmetic.down);
}

void add_expert_sum(Builder& b, const SumRow& op, const Access& tables) {
    Footprint footprint = {.split_cols = b.many_tokens ? 0 : op.y.cols};
    note(footprint, tensor_of(op.y), true);
    note(footprint, tensor_of(op.outputs), false, false);
    note(footprint, tables);
    if (op.start.data) note(footprint, tensor_of(op.start), false);
    for (const void* choice : {static_cast<const void*>(op.weights), static_cast<const void*>(op.ids)})
        if (choice) note(footprint, access_of(choice, int64_t(op.y.rows) * op.top_k * kFloatBytes, false));
    if (b.schedule) add_row_op(*b.schedule, footprint, op.y.rows, op);
}

void add_experts(Builder& b, const ExpertsOp& op, int32_t* damaged_layer) {
    const int64_t pairs = op.x.rows * op.top_k, experts = std::ssize(op.experts);
    const Expert& first = op.experts[0];
    const int tile_tokens = expert_tile_tokens(b, first, op.exact, pairs, experts);
    const uint8_t* slot = op.ids ? nullptr : op.banks.starts[0];
    ExpertWork work = begin_experts(
        b, op.x, op.banks.are_listed ? in_list(first, slot) : in_slot(first, slot), op.activation, op.exact,
        tile_tokens, op.ids ? Tensor{nullptr, pairs} : op.y, op.ids != nullptr);
    work.is_listed = op.banks.are_listed;
    if (!op.ids) return add_expert_gemms(b, work, {}, {}, {ceil_div(pairs, tile_tokens), pairs, 0, pairs});

    const GpuBanks banks = on_gpu(op.banks, first);
    auto* const ids = const_cast<Ints>(op.ids);
    SumRow sum = weighted_sum_of(op, work.outputs, damaged_layer);
    Access tables = access_of(op.ids, pairs * kFloatBytes, false);
    if (op.x.rows == 1) {
        add_expert_gemms(b, work, {.pairs_per_input = int(pairs), .ids = ids, .banks = banks}, tables,
                         {pairs, 1, 0, pairs});
    } else {
        const int64_t tiles = std::min(pairs, experts + pairs / tile_tokens);
        const PairTables t = take_pair_tables(b.scratch, tiles, pairs);
        Footprint footprint;
        note(footprint, tables);
        tables = access_of(
            t.tiles, reinterpret_cast<uint8_t*>(t.number_of + pairs) - reinterpret_cast<uint8_t*>(t.tiles),
            true);
        note(footprint, tables);
        const Grouping grouping = {{},         ids,     int(pairs), int(op.top_k), tile_tokens,
                                   int(tiles), t.tiles, t.token_of, t.number_of,   banks};
        if (b.schedule) add_launch(*b.schedule, footprint, group_pairs(grouping));
        tables.writes = false;
        add_expert_gemms(b, work, {t.tiles, t.token_of}, tables, {tiles, pairs, 0, pairs});
        sum.number_of = t.number_of;
    }
    add_expert_sum(b, sum, tables);
}

}  // namespace spillway
