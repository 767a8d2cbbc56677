// Ops on the CPU. If the model streams, an op's weights are first replaced by their leased copies in RAM.
#include "runtime/runtime.h"

namespace spillway {

struct HostRun {
    const Device& cpu;
    const Batch& batch;
};

static void run_one(const HostRun& s, const Op& op, const Batch& batch) {
    s.cpu.table->run(s.cpu.self(), {&op, 1}, batch);
}

static Status lease(Trunk& trunk, Weight& w) {
    ReadRequest request = read_request(w);
    TRY(trunk_lease(trunk, request));
    w = request.matrices[0];
    return {};
}

// A streamed matrix lasts only until the next is leased.
static Status run_leased(const HostRun& s, Trunk& trunk, MatmulOp op) {
    for (int i = 0; i < op.matrices; i++) {
        TRY(lease(trunk, op.w[i]));
        if (is_streaming(trunk))
            run_one(s, MatmulOp{.x = op.x, .y = {op.y[i]}, .w = {op.w[i]}, .matrices = 1, .exact = op.exact},
                    s.batch);
    }
    if (!is_streaming(trunk)) run_one(s, op, s.batch);
    return {};
}

static Status run_leased(const HostRun& s, Trunk& trunk, HeadMatmulOp op) {
    TRY(lease(trunk, op.w));
    run_one(s, op, s.batch);
    return {};
}

// The embedding stays on the drive. Each token's row is read and decoded as a table of one row.
static Status run_leased(const HostRun& s, Trunk& trunk, const EmbedOp& op) {
    const int32_t only_row = 0;
    for (int64_t first = 0; first < op.y.rows; first += kRowsPerFetch) {
        const int64_t count = std::min(kRowsPerFetch, op.y.rows - first);
        Weight rows[kRowsPerFetch];
        TRY(fetch_rows(trunk, op.table, s.batch.tokens.subspan(first, count), rows));
        for (int64_t i = 0; i < count; i++)
            run_one(s, EmbedOp{{row_of(op.y, first + i), 1, op.y.cols, op.y.stride}, rows[i], op.scale},
                    {.tokens = {&only_row, 1}});
    }
    return {};
}

// Runs as one EmbedOp for each head, with the cache's slots as the table and their indices as the tokens.
static Status run_lookup(const HostRun& s, RowCache& cache, const LookupOp& op) {
    for (const Span& span : s.batch.spans) {
        FoundRows found;
        TRY(await_rows(cache, *op.table, span, &found));
        const Tensor y = {row_of(op.y, span.first_row), span.rows, op.y.cols, op.y.stride};
        const int64_t cols = found.slots.cols;
        for (int64_t head = 0; head * cols < y.cols; head++)
            run_one(s, EmbedOp{columns(y, head * cols, cols), found.slots, op.table->scale},
                    {.tokens = {found.chosen + head * found.head_stride, size_t(span.rows)}});
    }
    return {};
}

static Status run_streamed(const HostRun& s, Trunk& trunk, const Op& op) {
    if (const auto* matmul = std::get_if<MatmulOp>(&op)) return run_leased(s, trunk, *matmul);
    if (const auto* heads = std::get_if<HeadMatmulOp>(&op)) return run_leased(s, trunk, *heads);
    if (const auto* embedding = std::get_if<EmbedOp>(&op)) return run_leased(s, trunk, *embedding);
    run_one(s, op, s.batch);
    return {};
}

Status run_on_host(Runtime& r, std::span<const Op> ops, const Batch& batch) {
    const HostRun s = {r.machine->devices.back(), batch};
    for (const Op& op : ops) {
        if (const auto* lookup = std::get_if<LookupOp>(&op))
            TRY(run_lookup(s, r.ngram_rows, *lookup));
        else if (r.experts.streamer)
            TRY(run_streamed(s, r.experts.streamer->trunk, op));
        else
            run_one(s, op, batch);
        poll_early_call(r.experts);
    }
    return {};
}

}  // namespace spillway
