// Attention, as an online softmax over blocks of keys. Blocks lie at fixed places and a masked key adds an
// exact zero, so a query's result does not depend on the tile or the span that it is in.
#include <cstring>

#include "backend/cpu/cpu.h"

namespace spillway {

constexpr int64_t kMaxTileQueries = 48;
constexpr int64_t kBlockKeys = kPageRows, kGatheredBytes = kBlockKeys * kMaxKeyWidth * sizeof(float);

// Queries that read the same keys. Caches of 16 and of 32 bits take the same prepared queries.
struct Tile {
    const Cpu& cpu;
    int64_t key_cols, value_cols;
    int64_t count = 0;
    bool has_sums = false;
    float* outputs[kMaxTileQueries];
    float top[kMaxTileQueries], total[kMaxTileQueries];
    alignas(64) uint8_t queries[kMaxTileQueries * kMaxKeyInputBytes];
    alignas(64) float sums[kMaxTileQueries * kMaxKeyWidth];

    Tile(const Cpu& on, int64_t keys, int64_t values) : cpu(on), key_cols(keys), value_cols(values) {}
};

// A sink is a key with this score and a value of zero.
static void add_query(Tile& tile, const float* q, float scale, float sink, float* output) {
    const MatmulKernel& kernel = matmul_kernel(tile.cpu, Format::f32, true);
    const int64_t i = tile.count++;
    for (int64_t c = 0; c < tile.key_cols; c++) tile.sums[c] = q[c] * scale;
    kernel.prepare(tile.queries + i * kernel.input_bytes(tile.key_cols), tile.sums, tile.key_cols);
    tile.top[i] = sink;
    tile.total[i] = 1;
    tile.outputs[i] = output;
}

// Query i sees the first visible(i) keys of the block.
template <class Visible>
static void attend_block(Tile& tile, const Weight& keys, const Weight& values, const Visible& visible) {
    const Kernels& kernels = tile.cpu.kernels;
    const MatmulKernel& kernel = matmul_kernel(tile.cpu, keys.format, true);
    alignas(64) float scores[kMaxTileQueries][kBlockKeys];
    float keep[kMaxTileQueries];
    kernel.multiply(
        {scores[0], kBlockKeys, keys, tile.queries, kernel.input_bytes(keys.cols), nullptr, tile.count});
    for (int64_t i = 0; i < tile.count; i++) {
        const int64_t seen = std::clamp<int64_t>(visible(i), 0, keys.rows);
        const float top = std::max(tile.top[i], kernels.max(scores[i], seen));
        keep[i] = std::exp(tile.top[i] - top);
        tile.total[i] = tile.total[i] * keep[i] + kernels.exp(scores[i], seen, top);
        tile.top[i] = top;
        std::fill(scores[i] + seen, scores[i] + keys.rows, 0.0f);
    }
    const bool adds = std::exchange(tile.has_sums, true);
    kernels.transposed_matmul({tile.sums, tile.value_cols, adds ? keep : nullptr, scores[0], kBlockKeys, 1,
                               tile.count, values, tile.value_cols});
}

static void finish(const Tile& tile) {
    for (int64_t i = 0; i < tile.count; i++) {
        const float *sums = tile.sums + i * tile.value_cols, scale = 1 / tile.total[i];
        for (int64_t c = 0; c < tile.value_cols; c++) tile.outputs[i][c] = sums[c] * scale;
    }
}

// Splits each of `sets` sets of queries into equal tiles, small enough to keep every thread busy, and calls
// body(set, first, count) for each tile.
template <class Body>
static void for_tiles(const Cpu& cpu, int64_t sets, int64_t queries, const Body& body) {
    if (sets == 0 || queries == 0) return;
    const int64_t wanted =
        std::max(ceil_div(queries, kMaxTileQueries), ceil_div(pool_threads(cpu.pool), sets));
    const int64_t size = ceil_div(queries, wanted), tiles = ceil_div(queries, size);
    parallel_for(cpu.pool, sets * tiles, [&](int64_t task) {
        const int64_t first =
            (tiles - 1 - task % tiles) * size;  // late rows see the most, so they start first
        body(task / tiles, first, std::min(size, queries - first));
    });
}

static int64_t group_of(const AttentionOp& op) { return op.q.cols / op.keys.width / op.keys.heads; }

// The queries of a cached head are numbered row by row.
static void add_queries(Tile& tile, const AttentionOp& op, const Span& span, int64_t cached_head,
                        int64_t first, int64_t count) {
    const int64_t group = group_of(op);
    for (int64_t i = first; i < first + count; i++) {
        const int64_t head = cached_head * group + i % group, at = span.first_row + i / group;
        add_query(tile, row_of(op.q, at) + head * tile.key_cols, op.scale, -INFINITY,
                  row_of(op.y, at) + head * tile.value_cols);
    }
}

static void attend_pages(const Cpu& cpu, const AttentionOp& op, const Span& span, int64_t cached_head,
                         int64_t first, int64_t count) {
    const int64_t group = group_of(op);
    const auto row = [&](int64_t i) { return (first + i) / group; };
    Tile tile(cpu, op.keys.width, op.y.cols / (group * op.keys.heads));
    add_queries(tile, op, span, cached_head, first, count);
    const int64_t end = span.position + row(count - 1) + 1;
    for (int64_t start = 0; start < end; start += kPageRows) {
        const auto page = [&](const Paged& cache) {
            return Weight{cache.format, cached_row(cache, span, cached_head, start), nullptr,
                          std::min(kPageRows, end - start), cache.width};
        };
        attend_block(tile, page(op.keys), page(op.values),
                     [&](int64_t i) { return span.position + row(i) + 1 - start; });
    }
    finish(tile);
}

// Gathers one block of rows, from `first` on, into `block`. row_at(i) is the address of row i of `count`.
template <class RowAt>
static Weight gather_block(uint8_t* block, Format format, int64_t cols, int64_t first, int64_t count,
                           const RowAt& row_at) {
    const Weight rows = {format, block, nullptr, std::min(kBlockKeys, count - first), cols};
    const int64_t row_bytes = code_bytes(format, cols);
    for (int64_t i = 0; i < rows.rows; i++)
        memcpy(block + i * row_bytes, row_at(first + i), size_t(row_bytes));
    return rows;
}

static int64_t whole_block(int64_t) { return kBlockKeys; }

static void attend_selected(Tile& tile, const Paged& keys, const Paged& values, int64_t cached_head,
                            const Selection& selection, const Span& span, int64_t row) {
    alignas(64) uint8_t blocks[2][kGatheredBytes];
    const int64_t visible = (span.position + row + 1) / keys.ratio,
                  dropped = dropped_rows(selection, visible);
    for (int64_t first = 0; first < visible - dropped; first += kBlockKeys) {
        const auto gather = [&](uint8_t* block, const Paged& cache) {
            return gather_block(block, cache.format, cache.width, first, visible - dropped, [&](int64_t i) {
                return cached_row(cache, span, cached_head,
                                  selected_row(selection, span.first_row + row, dropped, i));
            });
        };
        const Weight key_rows = gather(blocks[0], keys);
        attend_block(tile, key_rows,
                     values.offset_bytes == keys.offset_bytes ? key_rows : gather(blocks[1], values),
                     whole_block);
    }
}

// Attention for `count` heads of one row. `first` counts within the heads that share `cached_head`.
static void attend_row(const Cpu& cpu, const AttentionOp& op, const Span& span, int64_t row,
                       int64_t cached_head, int64_t first, int64_t count) {
    Tile tile(cpu, op.keys.width, op.y.cols / (op.q.cols / op.keys.width));
    add_queries(tile, op, span, cached_head, row * group_of(op) + first, count);
    attend_selected(tile, op.keys, op.values, cached_head, op.selection, span, row);
    finish(tile);
}

// Rows that select all their visible keys read the pages in place, in shared tiles. Other rows gather their
// keys.
void run(const Cpu& cpu, const Batch& batch, const AttentionOp& op) {
    const int64_t group = group_of(op), heads = op.keys.heads;
    for (const Span& span : batch.spans) {
        const int64_t dense = rows_that_select_all(op.selection, span);
        for_tiles(cpu, heads, dense * group, [&](int64_t head, int64_t first, int64_t count) {
            attend_pages(cpu, op, span, head, first, count);
        });
        for_tiles(cpu, (span.rows - dense) * heads, group, [&](int64_t set, int64_t first, int64_t count) {
            attend_row(cpu, op, span, dense + set / heads, set % heads, first, count);
        });
    }
}

static void attend_window(Tile& tile, const SparseAttentionOp& op, const Span& span, int64_t row) {
    alignas(64) uint8_t block[kGatheredBytes];
    const int64_t last = span.position + (op.sees_span ? span.rows - 1 : row);
    const int64_t count = std::min(op.window_rows, last + 1);
    for (int64_t first = 0; first < count; first += kBlockKeys) {
        const Weight rows = gather_block(block, Format::f32, tile.key_cols, first, count, [&](int64_t back) {
            return recent_row(op.window, span, last - back);
        });
        attend_block(tile, rows, rows, whole_block);
    }
}

static void attend_sparsely(const Cpu& cpu, const SparseAttentionOp& op, const Span& span, int64_t row,
                            int64_t first_head, int64_t count) {
    const int64_t at = span.first_row + row;
    Tile tile(cpu, op.q.cols / op.heads, op.y.cols / op.heads);
    alignas(64) float queries[kMaxTileQueries * kMaxKeyWidth];
    const float* const given = row_of(op.q, at) + first_head * tile.key_cols;
    float* const results = row_of(op.y, at) + first_head * tile.value_cols;
    const bool turns = !op.rotation.frequencies.empty();
    std::copy_n(given, count * tile.key_cols, queries);
    for (int64_t col = 0; op.norms_queries && col < count * tile.key_cols; col += tile.key_cols)
        rms_norm(cpu, queries + col, given + col, tile.key_cols, {}, op.query_eps);
    if (turns) rotate(queries, count * tile.key_cols, op.rotation, span.position + row);
    for (int64_t i = 0; i < count; i++)
        add_query(tile, queries + i * tile.key_cols, op.scale,
                  op.sinks.empty() ? -INFINITY : op.sinks[first_head + i], results + i * tile.value_cols);
    attend_window(tile, op, span, row);
    if (op.cache.width > 0) attend_selected(tile, op.cache, op.cache, 0, op.selection, span, row);
    finish(tile);
    if (turns) rotate(results, count * tile.value_cols, op.rotation, -(span.position + row));
}

void run(const Cpu& cpu, const Batch& batch, const SparseAttentionOp& op) {
    for (const Span& span : batch.spans)
        for_tiles(cpu, span.rows, op.heads, [&](int64_t row, int64_t first, int64_t count) {
            attend_sparsely(cpu, op, span, row, first, count);
        });
}

}  // namespace spillway
