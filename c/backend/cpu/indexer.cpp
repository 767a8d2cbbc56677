// The sparse indexer: scores a slice of rows against all their keys, keeps each row's best, and goes on.
#include <bit>
#include <cstring>
#include <numeric>

#include "backend/cpu/cpu.h"

namespace spillway {

constexpr int64_t kMaxTaskKeys = 2048;

struct Keys {  // of one span
    const Paged& cache;
    const Span& span;
    const uint8_t* gathered;  // null: they are read from the pages
};

// As many keys from `first` on as lie together, up to a page's worth.
static Weight keys_from(const Keys& keys, int64_t first, int64_t end) {
    const Paged& cache = keys.cache;
    const int64_t count = std::min(end - first, keys.gathered ? kPageRows : kPageRows / cache.ratio);
    const uint8_t* rows = keys.gathered ? keys.gathered + first * code_bytes(cache.format, cache.width)
                                        : cached_row(cache, keys.span, 0, first);
    return {cache.format, rows, nullptr, count, cache.width};
}

// A page holds a few keys among megabytes of other state, and a long span walks them all for every row,
// so it copies them together first. A short span would not earn the copy back.
static Keys gather_keys(const Cpu& cpu, const Paged& cache, const Span& span, Arena& buffer) {
    const Keys paged = {cache, span, nullptr};
    if (span.rows <= kShortSpanRows) return paged;
    const int64_t count = (span.position + span.rows) / cache.ratio, page_rows = kPageRows / cache.ratio;
    const int64_t row_bytes = code_bytes(cache.format, cache.width);
    uint8_t* gathered = buffer.base + std::exchange(buffer.used_bytes, buffer.used_bytes + count * row_bytes);
    parallel_rows(cpu.pool, ceil_div(count, page_rows), page_rows * cache.width, [&](int64_t page) {
        const Weight w = keys_from(paged, page * page_rows, count);
        memcpy(gathered + page * page_rows * row_bytes, w.codes, size_t(code_bytes(w)));
    });
    return {cache, span, gathered};
}

struct IndexedRow {
    int64_t at;  // in the batch
    // The row scores `count` keys: those that it sees, less the `dropped` ones that are not among its
    // candidates.
    int64_t count, dropped;
    float* scores;
};

// As many of a row's candidates from `first` on as the block holds.
static Weight candidates_from(const IndexerOp& op, const Keys& keys, const IndexedRow& row, int64_t first,
                              int64_t end, uint8_t* block) {
    const Weight w = {op.keys.format, block, nullptr, std::min(end - first, kPageRows), op.keys.width};
    const int64_t row_bytes = code_bytes(w.format, w.cols);
    for (int64_t i = 0; i < w.rows; i++) {
        const int64_t key = selected_row(op.among, row.at, row.dropped, first + i);
        memcpy(block + i * row_bytes, keys_from(keys, key, key + 1).codes, size_t(row_bytes));
    }
    return w;
}

static void score_keys(const Cpu& cpu, const IndexerOp& op, const Keys& keys, const IndexedRow& row,
                       int64_t first, int64_t end) {
    const MatmulKernel& kernel = matmul_kernel(cpu, op.keys.format, true);
    const int64_t heads = op.weights.cols, input_bytes = kernel.input_bytes(op.keys.width);
    alignas(64) uint8_t queries[kMaxIndexerHeads * (kMaxIndexerWidth * sizeof(float) + kCacheLineBytes)];
    alignas(64) float dots[kMaxIndexerHeads * kPageRows];
    alignas(64) uint8_t block[kPageRows * kMaxIndexerWidth * sizeof(float)];
    float ones[kMaxIndexerHeads];
    std::fill_n(ones, heads, 1.0f);
    const float* weights = op.weights.data ? row_of(op.weights, row.at) : ones;
    for (int64_t h = 0; h < heads; h++)
        kernel.prepare(queries + h * input_bytes, row_of(op.q, row.at) + h * op.keys.width, op.keys.width);
    for (Weight w; first < end; first += w.rows) {
        w = row.dropped > 0 ? candidates_from(op, keys, row, first, end, block) : keys_from(keys, first, end);
        kernel.multiply({dots, w.rows, w, queries, input_bytes, nullptr, heads});
        for (int64_t i = 0; i < heads * w.rows; i++) dots[i] = dots[i] < 0 ? 0 : dots[i];
        cpu.kernels.transposed_matmul(
            {row.scores + first, 0, nullptr, weights, 0, 1, 1, as_weight(dots, heads, w.rows), w.rows});
    }
}

// Orders by score, and then by the lower index.
static uint64_t merit(float score, int64_t index) {
    const auto bits = std::bit_cast<uint32_t>(score + 0.0f);  // -0 ties with +0
    return uint64_t(bits >> 31 ? ~bits : bits | 1U << 31) << 32 | ~uint32_t(index);
}

// Top-k in one pass. Whenever 2 * top_k candidates have gathered, the worse half is dropped, and later scores
// must beat the worst that was kept.
static void select_best(const float* scores, int64_t count, int64_t top_k, int32_t* chosen) {
    if (count <= top_k) return std::iota(chosen, chosen + count, 0);
    uint64_t candidates[2 * kMaxChosenKeys], bar = 0;
    int64_t kept = 0;
    const auto halve = [&] {
        std::nth_element(candidates, candidates + top_k - 1, candidates + kept, std::greater<>());
        bar = candidates[(kept = top_k) - 1];
    };
    for (int64_t i = 0; i < count; i++) {
        if (merit(scores[i], i) <= bar) continue;
        candidates[kept++] = merit(scores[i], i);
        if (kept == 2 * top_k) halve();
    }
    halve();
    for (int64_t i = 0; i < top_k; i++) chosen[i] = int32_t(~uint32_t(candidates[i]));
    std::sort(chosen, chosen + top_k);
}

// Scores each pool by its best key, overwriting the start of row.scores, and lists the best pools.
static void choose_candidates(const Selection& candidates, const IndexedRow& row) {
    const int64_t pools = whole_pools(candidates, row.count);
    for (int64_t i = 0; i < pools && pools > candidates.top_k; i++)
        row.scores[i] =
            *std::max_element(row.scores + i * candidates.pool, row.scores + (i + 1) * candidates.pool);
    select_best(row.scores, pools, candidates.top_k, candidates.rows + row.at * candidates.top_k);
}

static void choose_keys(const IndexerOp& op, const IndexedRow& row) {
    const int64_t top_k = op.selection.top_k;
    int32_t* chosen = op.selection.rows + row.at * top_k;
    select_best(row.scores, row.count, top_k, chosen);
    for (int64_t i = 0; i < top_k && row.dropped > 0; i++)
        chosen[i] = int32_t(selected_row(op.among, row.at, row.dropped, chosen[i]));
    if (op.candidates.rows) choose_candidates(op.candidates, row);
}

// Rows [first, end) of the span, all within one slice of the batch.
static void index_rows(const Cpu& cpu, const IndexerOp& op, const IndexerScratch& scratch, const Keys& keys,
                       int64_t first, int64_t end) {
    const Span& span = keys.span;
    const int64_t top_k = op.selection.top_k, rows = end - first;
    const auto indexed = [&](int64_t row) {
        const int64_t at = span.first_row + row, visible = (span.position + row + 1) / op.keys.ratio;
        const int64_t dropped = dropped_rows(op.among, visible);
        return IndexedRow{at, visible - dropped, dropped,
                          scratch.scores + at % scratch.slice_rows * scratch.row_stride};
    };
    int64_t most = 0;
    for (int64_t row = first; row < end; row++) most = std::max(most, indexed(row).count);
    if (most > top_k) {
        const int64_t even_keys = ceil_div(most * rows, pool_threads(cpu.pool));
        const int64_t task_keys = std::min(kMaxTaskKeys, round_up(even_keys, kPageRows));
        parallel_for(cpu.pool, ceil_div(most, task_keys) * rows, [&](int64_t task) {
            const IndexedRow row = indexed(first + task % rows);
            const int64_t key = task / rows * task_keys;
            if (row.count > std::max(top_k, key))
                score_keys(cpu, op, keys, row, key, std::min(row.count, key + task_keys));
        });
    }
    parallel_rows(cpu.pool, rows, most + 1, [&](int64_t i) { choose_keys(op, indexed(first + i)); });
}

void run(const Cpu& cpu, const Batch& batch, const IndexerOp& op) {
    const int64_t slice_rows = batch.indexer.slice_rows;
    Arena buffer = {batch.indexer.keys};
    for (const Span& span : batch.spans) {
        const Keys keys = gather_keys(cpu, op.keys, span, buffer);
        for (int64_t first = 0, end; first < span.rows; first = end) {
            end = std::min(span.rows, first + slice_rows - (span.first_row + first) % slice_rows);
            index_rows(cpu, op, batch.indexer, keys, first, end);
        }
    }
}

}  // namespace spillway
