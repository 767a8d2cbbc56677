// Attention, as an online softmax over blocks of keys. Blocks lie at fixed places and a masked key adds an
// exact zero, so a query's result does not depend on the tile or the span that it is in.
#include <cstring>

#include "backend/cpu/cpu.h"

namespace spillway {

constexpr int64_t kMaxTileQueries = 48;
constexpr int64_t kBlockKeys = kPageRows;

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

// body(set, first, count) for even tiles of each of `sets` sets of queries, small enough to busy every
// thread.
template <class Body>
static void for_tiles(const Cpu& cpu, int64_t sets, int64_t queries, const Body& body) {
    const int64_t wanted =
        std::max(ceil_div(queries, kMaxTileQueries), ceil_div(pool_threads(cpu.pool), sets));
    const int64_t size = ceil_div(queries, wanted), tiles = ceil_div(queries, size);
    parallel_for(cpu.pool, sets * tiles, [&](int64_t task) {
        const int64_t first =
            (tiles - 1 - task % tiles) * size;  // late rows see the most, so they start first
        body(task / tiles, first, std::min(size, queries - first));
    });
}

// The queries of a cached head are numbered row by row.
static void attend_pages(const Cpu& cpu, const AttentionOp& op, const Span& span, int64_t cached_head,
                         int64_t first, int64_t count) {
    const int64_t heads = op.q.cols / op.keys.width, group = heads / op.keys.heads;
    const auto row = [&](int64_t i) { return (first + i) / group; };
    Tile tile(cpu, op.keys.width, op.y.cols / heads);
    for (int64_t i = 0; i < count; i++) {
        const int64_t head = cached_head * group + (first + i) % group, at = span.first_row + row(i);
        add_query(tile, row_of(op.q, at) + head * tile.key_cols, op.scale, -INFINITY,
                  row_of(op.y, at) + head * tile.value_cols);
    }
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

void run(const Cpu& cpu, const Batch& batch, const AttentionOp& op) {
    const int64_t group = op.q.cols / op.keys.width / op.keys.heads;
    for (const Span& span : batch.spans)
        for_tiles(cpu, op.keys.heads, span.rows * group, [&](int64_t head, int64_t first, int64_t count) {
            attend_pages(cpu, op, span, head, first, count);
        });
}

// Copies scattered rows together, a block at a time; row_at(i) is the address of the i-th.
template <class RowAt>
static void attend_scattered(Tile& tile, Format format, int64_t count, const RowAt& row_at) {
    alignas(64) uint8_t block[kBlockKeys * kMaxKeyWidth * sizeof(float)];
    const int64_t row_bytes = code_bytes(format, tile.key_cols);
    for (int64_t first = 0; first < count; first += kBlockKeys) {
        const Weight rows = {format, block, nullptr, std::min(kBlockKeys, count - first), tile.key_cols};
        for (int64_t i = 0; i < rows.rows; i++)
            memcpy(block + i * row_bytes, row_at(first + i), size_t(row_bytes));
        attend_block(tile, rows, rows, [](int64_t) { return kBlockKeys; });
    }
}

static void attend_sparsely(const Cpu& cpu, const SparseAttentionOp& op, const Span& span, int64_t row,
                            int64_t first_head, int64_t count) {
    const int64_t at = span.first_row + row, position = span.position + row;
    Tile tile(cpu, op.q.cols / op.heads, op.y.cols / op.heads);
    for (int64_t head = first_head; head < first_head + count; head++)
        add_query(tile, row_of(op.q, at) + head * tile.key_cols, op.scale,
                  op.sinks.empty() ? -INFINITY : op.sinks[head], row_of(op.y, at) + head * tile.value_cols);
    const int64_t last = op.sees_span ? span.position + span.rows - 1 : position;
    attend_scattered(tile, Format::f32, std::min(op.window_rows, last + 1),
                     [&](int64_t back) { return recent_row(op.window, span, last - back); });
    if (op.cache.width > 0) {
        const Selection& selection = op.selection;
        const int64_t visible = (position + 1) / op.cache.ratio;
        attend_scattered(tile, op.cache.format, selection.rows ? std::min(visible, selection.top_k) : visible,
                         [&](int64_t i) {
                             return cached_row(op.cache, span, 0,
                                               selection.rows ? selection.rows[at * selection.top_k + i] : i);
                         });
    }
    finish(tile);
}

void run(const Cpu& cpu, const Batch& batch, const SparseAttentionOp& op) {
    for (const Span& span : batch.spans)
        for_tiles(cpu, span.rows, op.heads, [&](int64_t row, int64_t first, int64_t count) {
            attend_sparsely(cpu, op, span, row, first, count);
        });
}

}  // namespace spillway
