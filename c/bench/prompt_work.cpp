#include "bench/prompt_work.h"

#include "device/operands.h"
#include "plan/recording.h"

namespace spillway {

static double flops_of(const auto&, int64_t) { return 0; }

static double flops_of(const MatmulOp& op, int64_t) {
    double weights = 0;
    for (const Weight& w : std::span(op.w).first(op.matrices)) weights += double(w.rows * w.cols);
    return 2 * double(op.x.rows) * weights;
}

static double flops_of(const HeadMatmulOp& op, int64_t) {
    return 2 * double(op.x.rows) * double(op.heads * op.rows * op.w.cols);
}

static int64_t attended_rows(const Selection& selection, int64_t visible) {
    return visible - dropped_rows(selection, visible);
}

static double flops_of(const AttentionOp& op, int64_t position) {
    const int64_t keys = attended_rows(op.selection, position / op.keys.ratio);
    return 2 * double(op.q.rows * keys) * double(op.q.cols + op.y.cols);
}

static double flops_of(const SparseAttentionOp& op, int64_t position) {
    int64_t keys = std::min(op.window_rows, position);
    if (op.cache.width > 0) keys += attended_rows(op.selection, position / op.cache.ratio);
    return 2 * double(op.q.rows * keys) * double(op.q.cols + op.y.cols);
}

static double flops_of(const IndexerOp& op, int64_t position) {
    const int64_t keys = attended_rows(op.among, position / op.keys.ratio);
    return keys > op.selection.top_k ? 2 * double(op.q.rows * keys) * double(op.q.cols) : 0;
}

// Decaying the state, reading it twice and updating it.
static double flops_of(const DeltaRuleOp& op, int64_t) {
    return 7 * double(op.y.rows) * double(op.state.heads * op.state.dim * op.state.dim);
}

double op_flops(const Op& op, int64_t position) {
    return std::visit([&](const auto& some) { return flops_of(some, position); }, op);
}

static std::optional<KernelKey> key_of(const auto&) { return {}; }
static KernelKey key_of(const MatmulOp& op) { return {Kernel::matmul, op.w[0].format, op.exact}; }
static KernelKey key_of(const HeadMatmulOp& op) { return {Kernel::head_matmul, op.w.format, op.exact}; }
static KernelKey key_of(const AttentionOp&) { return {Kernel::attention}; }
static KernelKey key_of(const SparseAttentionOp&) { return {Kernel::attention}; }
static KernelKey key_of(const IndexerOp&) { return {Kernel::indexer}; }
static KernelKey key_of(const DeltaRuleOp&) { return {Kernel::recurrence}; }

static void add_experts(const ExpertsOp& call, int64_t layer, PromptWork& work) {
    const Expert& expert = call.experts[0];
    const int64_t count = std::ssize(call.experts);
    const bool is_routed = call.ids != nullptr;
    const Tensor hidden = {call.y.data, call.x.rows, expert.up.rows, padded_stride(expert.up.rows)};
    const MatmulOp up = {call.x, {hidden}, {expert.up}, 1, call.exact};
    work.ops.push_back({.layer = layer,
                        .key = key_of(up),
                        .op = up,
                        .repeats = double(3 * call.top_k),
                        .weight_bytes = double(count * expert_bytes(expert)),
                        .experts = is_routed ? count : 0,
                        .top_k = is_routed ? call.top_k : 0});
    // Each pair's output is written, and then read for the sum.
    const int64_t output_bytes = code_bytes(Format::f32, call.top_k * call.y.cols);
    if (is_routed) work.ops.push_back({.layer = layer, .row_bytes = 2 * double(output_bytes)});
}

static void add_op(Op& op, int64_t layer, PromptWork& work) {
    const Operands operands = operands_of(op);
    const bool is_for_every_row = operands.values.count > 0 && operands.values.items[0].rows >= work.rows;
    if (!is_for_every_row || std::holds_alternative<CombineOp>(op)) return;
    if (operands.experts) return add_experts(*operands.experts, layer, work);
    const auto key =
        std::visit([](const auto& some) -> std::optional<KernelKey> { return key_of(some); }, op);
    OpWork& added = work.ops.emplace_back(OpWork{layer, key, op});
    if (key) {
        for (const Weight* w : operands.matrices) added.weight_bytes += double(weight_bytes(*w));
        return;
    }
    for (const Values& values : operands.values)
        added.row_bytes += double(values.rows * values.row_bytes) / double(work.rows);
}

PromptWork list_prompt_work(const Network& network, bool exact, int64_t rows) {
    PassShape shape = {.is_short = false, .batches = {{rows, 1, 1}}};
    if (network.head.follow) shape.batches.push_back({rows, 1, rows, 0, true});
    Program program = record_pass(network, shape, exact).program;
    PromptWork work = {rows};
    for (size_t i = 0; i < program.ops.size(); i++)
        add_op(program.ops[i], std::min<int64_t>(program.layer_of_op[i], network.layers - 1), work);
    return work;
}

}  // namespace spillway
