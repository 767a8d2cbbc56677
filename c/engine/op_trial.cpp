#include "engine/op_trial.h"

#include <bit>
#include <cmath>
#include <deque>

#include "base/os.h"
#include "base/random.h"
#include "device/operands.h"
#include "format/encode.h"
#include "store/synthetic.h"

namespace spillway {

// A comparison's span ends with the second page, where every compressor completes a block.
constexpr int64_t kTrialEnd = 2 * kPageRows;
constexpr int64_t kTrialKeys = 17, kTrialExperts = 2, kTrialTokens = 4;

// Rounded inputs stay far below this, and a wrong kernel far above.
constexpr double kMostTrialError = 0.04;
constexpr int kFp8Steps = 16;  // from 0 to 1, as many as e4m3 holds

struct TrialValues {  // of the image, as floats of some format
    int64_t offset, bytes;
    Format format;
    bool is_exact;  // whole numbers, or bits that must repeat
};

// Activations and state lie in one image, which both devices start from.
struct Trial {
    Machine& machine;
    const Device& gpu;
    int64_t rows;
    int64_t end = kTrialEnd;  // the position after the span
    int input_steps = 0;  // if not 0, inputs are multiples of its inverse, which rounding leaves as they are
    std::vector<uint8_t> image = {};
    std::vector<TrialValues> results = {};
    std::deque<std::vector<uint8_t>> weights = {};
    // Both are minus the offsets that the op adds for its state.
    std::vector<int64_t> page_offsets = {};
    int64_t block_offset = 0;

    const Device& cpu() const { return machine.devices.back(); }
};

// ---- Ops are cut down to what costs little, and still takes the same kernels.

static void shrink(auto&) {}
static void shrink(EmbedOp& op) { op.table.rows = kTrialTokens; }
static void shrink(RouteOp& op) { op.table = nullptr; }
static void shrink(Selection& selection) { selection.top_k = std::min(selection.top_k, kTrialKeys); }
static void shrink(AttentionOp& op) { shrink(op.selection); }
static void shrink(SparseAttentionOp& op) { shrink(op.selection); }

static void shrink(IndexerOp& op) {
    for (Selection* selection : {&op.selection, &op.candidates, &op.among}) shrink(*selection);
}

static void shrink(MatmulOp& op) {
    op.matrices = 1;
    op.w[0].rows = op.y[0].cols = std::min<int64_t>(op.w[0].rows, has_groups(op.w[0].format) ? 4096 : 272);
    op.y[0].stride = padded_stride(op.y[0].cols);
}

static void shrink(HeadMatmulOp& op) {
    const int64_t heads = std::min<int64_t>(op.heads, 2);
    for (int64_t* size : {&op.x.cols, &op.y.cols, &op.w.rows}) *size = *size / op.heads * heads;
    op.heads = heads;
}

static Op shrunk(Op op) {
    std::visit([](auto& some) { shrink(some); }, op);
    return op;
}

std::string timing_key(Op op) {
    const Operands operands = operands_of(op);
    std::string key = std::to_string(op.index());
    if (const auto* matmul = std::get_if<MatmulOp>(&op)) key += matmul->exact ? " exact" : "";
    if (const auto* gate = std::get_if<GateOp>(&op)) key += gate->is_silu ? " silu" : "";
    if (const auto* indexer = std::get_if<IndexerOp>(&op)) key += indexer->among.rows ? " among" : "";
    for (const Vector* v : operands.vectors) key += strf(" %zu", v->size());
    for (const Weight* w : operands.matrices) key += strf(" %d:%ldx%ld", int(w->format), w->rows, w->cols);
    for (const StateUse& state : operands.state) key += strf(" %d:%ld", int(state.format), state.bytes);
    for (const Values& values : operands.values) key += strf(" %ld", values.row_bytes);
    if (const ExpertsOp* call = operands.experts)
        key += strf(" %d %d %d", int(call->experts[0].up.format), int(call->experts[0].down.format),
                    call->exact);
    return key;
}

std::string trial_key(const Op& op) {
    const bool has_kernels = !std::holds_alternative<CombineOp>(op) && !std::holds_alternative<LookupOp>(op);
    return has_kernels ? timing_key(shrunk(op)) : "";
}

// ---- Making things up

static float made_up(const Trial& t, int64_t index) {
    const double value = 2 * random_unit(t.weights.size(), index) - 1;
    return float(t.input_steps ? std::round(value * t.input_steps) / t.input_steps : value);
}

static int64_t take_values(Trial& t, int64_t bytes) {
    const int64_t offset = round_up(std::ssize(t.image), kSlotAlignBytes);
    t.image.resize(offset + round_up(bytes, kSlotAlignBytes));
    return offset;
}

// Long runs of values repeat after a prime number of them, since copying is much quicker.
static void fill(Trial& t, const TrialValues& s) {
    const int64_t period_bytes = code_bytes(s.format, 16381), end = s.offset + s.bytes;
    for (int64_t at = s.offset; at < std::min(end, s.offset + period_bytes); at += code_bytes(s.format, 1)) {
        const float value = made_up(t, at);
        const uint16_t half = to_f16(value);
        s.format == Format::f16 ? memcpy(&t.image[at], &half, sizeof half)
                                : memcpy(&t.image[at], &value, sizeof value);
    }
    for (int64_t at = s.offset + period_bytes; at < end; at += period_bytes)
        memcpy(&t.image[at], &t.image[s.offset], size_t(std::min(period_bytes, end - at)));
}

static Weight made_up_like(Trial& t, Weight w) {
    w.phase = 0;
    return synthesize(t.machine.pool, w.format, w.rows, w.cols, t.weights.size(),
                      t.weights.emplace_back(weight_bytes(w)).data());
}

static void make_up_state(Trial& t, const Operands& operands, bool is_paged, int64_t* block_offset) {
    int64_t first = INT64_MAX, end = 0;
    for (const StateUse& state : operands.state) {
        if (state.is_paged != is_paged) continue;
        first = std::min(first, state.offset_bytes);
        end = std::max(end, state.offset_bytes + state.bytes);
    }
    if (end == 0) return;
    *block_offset = take_values(t, end - first) - first;
    for (const StateUse& state : operands.state) {
        if (state.is_paged != is_paged) continue;
        const TrialValues stretch = {*block_offset + state.offset_bytes, state.bytes, state.format, false};
        fill(t, stretch);
        if (state.writes) t.results.push_back(stretch);
    }
}

// Makes up the op's inputs, state and weights. Afterwards its activations are offsets within the image. A
// list of ids counts up from 0 in each row.
static void make_up(Trial& t, Op& op) {
    const Operands operands = operands_of(op);
    const auto* route = std::get_if<RouteOp>(&op);
    take_values(t, 1);  // no offset is null
    for (const Values& values : operands.values) {
        const bool is_list = values.stride_bytes == 0 && !(route && values.field == &route->weights);
        const int64_t bytes = (values.rows - 1) * values.stride_bytes + values.row_bytes,
                      offset = take_values(t, bytes);
        fill(t, {offset, bytes, Format::f32});
        for (int32_t i = 0; is_list && i < bytes / 4; i++) {
            const int32_t entry = i % int32_t(bytes / 4 / t.rows);
            memcpy(&t.image[offset + 4 * i], &entry, sizeof entry);
        }
        for (int64_t row = 0; values.use == Use::write && row < values.rows; row++)
            t.results.push_back({offset + row * values.stride_bytes, values.row_bytes, Format::f32, is_list});
        set_address(values, std::bit_cast<uint8_t*>(offset));
    }
    t.page_offsets.resize(ceil_div(t.end, kPageRows));
    for (int64_t& offset : t.page_offsets) make_up_state(t, operands, true, &offset);
    make_up_state(t, operands, false, &t.block_offset);
    for (Weight* w : operands.matrices) *w = made_up_like(t, *w);
    for (Vector* v : operands.vectors)
        *v = {reinterpret_cast<const float*>(made_up_like(t, {Format::f32, {}, {}, std::ssize(*v), 1}).codes),
              v->size()};
}

// ---- Running

struct TrialBatch {
    std::vector<uint8_t*> pages;
    Span span;
    std::vector<int32_t> tokens, output_rows;
    Batch batch;
    Mapping keys, scores;  // the indexer's, on the CPU
    PassMemory pass;       // on a GPU
};

static int64_t score_bytes(const Trial& t) { return code_bytes(Format::f32, t.rows * padded_stride(t.end)); }

// Gives the op the addresses of the image at `base`.
static void bind_to_image(const Trial& t, uint8_t* base, uint8_t* scores, Op& op, TrialBatch& b) {
    const auto at = [&](int64_t offset) { return std::bit_cast<uint8_t*>(intptr_t(base) + offset); };
    for (const Values& values : operands_of(op).values) set_address(values, at(intptr_t(address_of(values))));
    for (const int64_t offset : t.page_offsets) b.pages.push_back(at(offset));
    b.span = {0, t.rows, t.end - t.rows, t.end - t.rows, false, b.pages.data(), at(t.block_offset)};
    for (int32_t row = 0; row < t.rows; row++) {
        b.tokens.push_back(row % kTrialTokens);
        b.output_rows.push_back(int32_t(t.rows) - 1 - row);
    }
    const IndexerScratch indexer = {b.keys.get(), reinterpret_cast<float*>(scores), t.rows,
                                    padded_stride(t.end)};
    b.batch = {{&b.span, 1}, b.tokens, b.output_rows, indexer, t.rows <= kShortSpanRows};
}

static Status upload(const Device& gpu, std::span<const Weight> matrices, const uint8_t** address) {
    int64_t bytes = 0;
    for (const Weight& w : matrices) bytes += slot_bytes(w);
    Bytes memory;
    TRY(gpu.table->allocate(gpu.self(), bytes, &memory));
    *address = memory.data();
    return gpu.table->layers->upload(gpu.self(), memory.data(), matrices);
}

static Status upload_weights(const Device& gpu, Op& op) {
    const Operands operands = operands_of(op);
    const uint8_t* address;
    for (Weight* w : operands.matrices) {
        TRY(upload(gpu, {w, 1}, &address));
        *w = in_slot(*w, address);
    }
    for (Vector* v : operands.vectors) {
        const Weight words = {Format::f32, bytes_of(v->data(), 0).data(), nullptr, 1, std::ssize(*v)};
        TRY(upload(gpu, {&words, 1}, &address));
        *v = {reinterpret_cast<const float*>(address), v->size()};
    }
    return {};
}

// Sends the image, binds the op to it, and starts a pass.
static Status begin_on_gpu(Trial& t, Op& op, TrialBatch& b, Transfer* image) {
    const Device& gpu = t.gpu;
    const LayerTable& table = *gpu.table->layers;
    Bytes memory, scores;
    TRY(gpu.table->allocate(gpu.self(), std::ssize(t.image), &memory));
    TRY(gpu.table->allocate(gpu.self(), score_bytes(t), &scores));
    TRY(gpu.table->allocate(gpu.self(), batch_table_bytes(1, t.rows, 1, std::ssize(t.page_offsets)),
                            &b.pass.tables));
    TRY(gpu.table->allocate(gpu.self(), table.scratch_bytes({&op, 1}), &b.pass.scratch));
    bind_to_image(t, memory.data(), scores.data(), op, b);
    *image = {t.image.data(), memory.data(), std::ssize(memory)};
    table.begin(gpu.self(), {&b.batch, 1}, b.pass);
    table.send(gpu.self(), *image);
    return {};
}

// Binds the op to a copy of the image, which is aligned as the CPU's kernels need.
static Status begin_on_cpu(const Trial& t, Op& op, TrialBatch& b, Mapping* copy) {
    TRY(map_memory(std::ssize(t.image), copy));
    std::ranges::copy(t.image, copy->get());
    TRY(map_memory(code_bytes(Format::f32, t.end * kMaxIndexerWidth), &b.keys));
    TRY(map_memory(score_bytes(t), &b.scores));
    bind_to_image(t, copy->get(), b.scores.get(), op, b);
    return {};
}

static bool agree(const Trial& t, const uint8_t* expected) {
    double difference = 0, size = 0;
    for (const TrialValues& s : t.results) {
        if (s.is_exact && memcmp(&t.image[s.offset], &expected[s.offset], size_t(s.bytes)) != 0) return false;
        const Weight got = {s.format, &t.image[s.offset]}, want = {s.format, &expected[s.offset]};
        for (int64_t i = 0; !s.is_exact && code_bytes(s.format, i) < s.bytes; i++) {
            difference += std::pow(double(weight_at(got, 0, i)) - weight_at(want, 0, i), 2);
            size += std::pow(weight_at(want, 0, i), 2);
        }
    }
    return difference <= kMostTrialError * kMostTrialError * size;
}

static Status try_plain_op(Trial& t, Op op, bool* agrees) {
    if (std::holds_alternative<IndexerOp>(op)) t.input_steps = 1;  // or scores could change their order
    make_up(t, op);
    Mapping expected;
    Op on_cpu = op;
    TrialBatch cpu_batch, gpu_batch;
    TRY(begin_on_cpu(t, on_cpu, cpu_batch, &expected));
    t.cpu().table->run(t.cpu().self(), {&on_cpu, 1}, cpu_batch.batch);

    Transfer image;
    TRY(upload_weights(t.gpu, op));
    TRY(begin_on_gpu(t, op, gpu_batch, &image));
    const Segment segment = {{&op, 1}, 0};
    t.gpu.table->layers->run(t.gpu.self(), {&segment, 1}, nullptr);
    TRY(t.gpu.table->layers->fetch(t.gpu.self(), {&image, 1}));
    *agrees = agree(t, expected.get());
    return {};
}

// ---- Experts. Every row chooses both.

// Fills in y, and gives the pairs' outputs: the first expert's rows, and then the second's.
static Status experts_on_cpu(const Trial& t, const ExpertsOp& call, const Tensor& outputs) {
    std::vector<int32_t> pairs(kTrialExperts * t.rows), row_of(pairs.size());
    for (int32_t row = 0; row < std::ssize(pairs); row++) {
        pairs[row] = int32_t(row % t.rows * kTrialExperts + row / t.rows);
        row_of[pairs[row]] = row;
    }
    const auto rows = int32_t(t.rows);
    const ExpertTask tasks[] = {{&call.experts[0], 0, rows}, {&call.experts[1], rows, rows}};
    TRY(t.cpu().table->submit(t.cpu().self(), {call.x, kTrialExperts, call.weights, pairs.data(), tasks,
                                               call.activation, call.exact, true, outputs}));
    const Op sum = SumPairsOp{call.y, outputs, row_of.data(), call.weights, kTrialExperts, false};
    t.cpu().table->run(t.cpu().self(), {&sum, 1}, {});
    return {};
}

// The GPU has the first expert, and the host answers for the second if it has been posted the right rows.
static Status run_with_mailbox(const Trial& t, const ExpertsOp& call, const Tensor& x,
                               const Tensor& outputs) {
    const LayerTable& table = *t.gpu.table->layers;
    void* gpu = t.gpu.self();
    Arena mapped;
    Bytes own_outputs;
    TRY(table.allocate_mapped(gpu, 2 * std::ssize(bytes_of(outputs)) + (64 << 10), &mapped.base));
    TRY(t.gpu.table->allocate(gpu, outputs.rows * outputs.stride * 4, &own_outputs));
    auto* slot_of = take<const uint8_t*>(mapped, kTrialExperts);
    const auto arithmetic = [&](const Weight& w) {
        return t.cpu().table->arithmetic(t.cpu().self(), w.format, call.exact);
    };
    const Mailbox m = {
        .slot_of = slot_of,
        .arithmetic = {arithmetic(call.experts[0].up), arithmetic(call.experts[0].down)},
        .outputs = {reinterpret_cast<float*>(own_outputs.data()), outputs.rows, outputs.cols, outputs.stride},
        .x = take_tensor(mapped, x.rows, x.cols),
        .ids = take<int32_t>(mapped, outputs.rows),
        .row_of = take<int32_t>(mapped, outputs.rows),
        .posted = take<uint32_t>(mapped, 1),
        .uploaded_slots = take<const uint8_t*>(mapped, outputs.rows),
        .host_outputs = take_tensor(mapped, outputs.rows, outputs.cols),
        .answered = take<uint32_t>(mapped, 1)};
    slot_of[0] = call.banks.starts[0];
    slot_of[1] = nullptr;
    *m.posted = 0;
    *m.answered = 0;
    const Op ops[] = {DispatchOp{call, nullptr, m}, CombineOp{call, m}};
    const Segment segment = {ops, 0};
    Launches launches;
    table.run(gpu, {&segment, 1}, &launches);
    const Status posted = table.await_post(gpu, *m.posted);
    for (int64_t row = 0; posted.ok() && row < x.rows; row++) {
        if (!std::equal(row_of(x, row), row_of(x, row) + x.cols, row_of(m.x, row))) continue;
        m.row_of[kTrialExperts * row + 1] = int32_t(row);
        std::copy_n(row_of(outputs, x.rows + row), x.cols, row_of(m.host_outputs, row));
    }
    __atomic_store_n(m.answered, 1, __ATOMIC_RELEASE);
    table.take_answers(gpu);
    return table.check(gpu);
}

static Status try_experts(Trial& t, ExpertsOp call, bool has_mailbox, bool* agrees) {
    constexpr int64_t kHidden = 256;
    Expert experts[kTrialExperts];
    std::vector<Weight> matrices;
    for (Expert& e : experts) {
        e = call.experts[0];
        e.gate.rows = e.up.rows = e.down.cols = e.gate.rows % kHidden == 0 ? kHidden : e.gate.rows;
        for (Weight* w : {&e.gate, &e.up, &e.down}) matrices.push_back(*w = made_up_like(t, *w));
    }
    // The ids and the weights only need to be non-null here; make_up replaces them.
    call = {
        call.y,      call.x, experts,   call.activation, kTrialExperts, std::bit_cast<int32_t*>(call.x.data),
        call.x.data, 0,      call.exact};
    Op op = call;
    make_up(t, op);
    // The weights are powers of two, since a GPU matches the CPU's bits only for the experts, and not for
    // their weighted sum.
    auto* weights = reinterpret_cast<float*>(&t.image[intptr_t(std::get<ExpertsOp>(op).weights)]);
    for (int64_t pair = 0; pair < t.rows * kTrialExperts; pair++) weights[pair] = pair % 3 == 0 ? 0.5f : 2;
    for (TrialValues& result : t.results) result.is_exact = has_mailbox;

    Mapping expected;
    std::vector<float> values(kTrialExperts * t.rows * padded_stride(call.x.cols));
    const Tensor outputs = {values.data(), kTrialExperts * t.rows, call.x.cols, padded_stride(call.x.cols)};
    Op on_cpu = op;
    TrialBatch cpu_batch, gpu_batch;
    TRY(begin_on_cpu(t, on_cpu, cpu_batch, &expected));
    TRY(experts_on_cpu(t, std::get<ExpertsOp>(on_cpu), outputs));

    Transfer image;
    ExpertsOp& on_gpu = std::get<ExpertsOp>(op);
    on_gpu.banks.bits = 1;
    TRY(upload(t.gpu, matrices, on_gpu.banks.starts.data()));
    TRY(begin_on_gpu(t, op, gpu_batch, &image));
    const Segment segment = {{&op, 1}, 0};
    if (has_mailbox)
        TRY(run_with_mailbox(t, on_gpu, std::get<ExpertsOp>(on_cpu).x, outputs));
    else
        t.gpu.table->layers->run(t.gpu.self(), {&segment, 1}, nullptr);
    TRY(t.gpu.table->layers->fetch(t.gpu.self(), {&image, 1}));
    *agrees = agree(t, expected.get());
    return {};
}

Status try_op(Machine& machine, const Device& gpu, const Op& given, const TrialShape& shape, bool* agrees) {
    Trial t = {machine, gpu, shape.rows};
    Op op = shrunk(given);
    const ExpertsOp* call = operands_of(op).experts;
    if (t.rows > kShortSpanRows && (call || std::holds_alternative<MatmulOp>(op))) t.input_steps = kFp8Steps;
    TRY(gpu.table->reserve(gpu.self(), {}));
    return call ? try_experts(t, *call, shape.has_mailbox, agrees) : try_plain_op(t, op, agrees);
}

// ---- Timing

// `run` gets a count, which is doubled until that many runs take long enough.
static Status time_runs(double least_seconds, const auto& run, double* seconds) {
    TRY(run(1));
    for (int64_t runs = 1;; runs *= 2) {
        const double start = now_seconds();
        TRY(run(runs));
        const double elapsed = now_seconds() - start;
        *seconds = elapsed / double(runs);
        if (2 * elapsed >= least_seconds) return {};
    }
}

static Status time_on_cpu(const Trial& t, Op op, double least_seconds, double* seconds) {
    Mapping image;
    TrialBatch b;
    TRY(begin_on_cpu(t, op, b, &image));
    const std::vector<int32_t> span_rows(t.rows, int32_t(t.rows));
    b.batch.span_rows = span_rows;
    const auto run = [&](int64_t runs) {
        for (int64_t i = 0; i < runs; i++) t.cpu().table->run(t.cpu().self(), {&op, 1}, b.batch);
        return Status{};
    };
    return time_runs(least_seconds, run, seconds);
}

static Status time_on_gpu(Trial& t, Op op, double least_seconds, double* seconds) {
    const LayerTable& table = *t.gpu.table->layers;
    void* gpu = t.gpu.self();
    Transfer image;
    TrialBatch b;
    TRY(t.gpu.table->reserve(gpu, {}));
    TRY(upload_weights(t.gpu, op));
    TRY(begin_on_gpu(t, op, b, &image));
    const Segment segment = {{&op, 1}, 0};
    const auto run = [&](int64_t runs) {
        for (int64_t i = 0; i < runs; i++) table.run(gpu, {&segment, 1}, nullptr);
        return table.check(gpu);
    };
    TRY(time_runs(least_seconds, run, seconds));
    return t.gpu.table->reserve(gpu, {});
}

Status time_op(Machine& machine, const Device& device, Op op, int64_t rows, int64_t position,
               double least_seconds, double* seconds) {
    Trial t = {machine, device, rows, position + rows};
    make_up(t, op);
    return device.backend == Backend::cpu ? time_on_cpu(t, op, least_seconds, seconds)
                                          : time_on_gpu(t, op, least_seconds, seconds);
}

}  // namespace spillway
