// Rotary positions, the paged cache, and attention over it.
#include <cmath>
#include <cstring>

#include "backend/cpu/cpu.h"

namespace spillway {

void run(const Cpu& cpu, const Batch& batch, const RopeOp& op) {
    const int64_t n = std::ssize(op.frequencies);
    for (const Span& span : batch.spans) {
        parallel_rows(cpu.pool, span.rows, op.x.cols, [&](int64_t row) {
            float cosines[kMaxKeyWidth / 2], sines[kMaxKeyWidth / 2];
            for (int64_t i = 0; i < n; i++)
                sincosf(float(span.position + row) * op.frequencies[i], sines + i, cosines + i);
            for (int64_t col = 0; col < op.x.cols; col += 2 * n) {
                float* x = row_of(op.x, span.first_row + row) + col;
                for (int64_t i = 0; i < n; i++) {
                    const float a = x[i], b = x[i + n];
                    x[i] = a * cosines[i] - b * sines[i];
                    x[i + n] = b * cosines[i] + a * sines[i];
                }
            }
        });
    }
}

static uint8_t* cached_row(const Paged& cache, const Span& span, int64_t head, int64_t position) {
    const int64_t row = head * kPageRows + position % kPageRows;
    return span.pages[position / kPageRows] + cache.offset_bytes +
           row * code_bytes(cache.format, cache.width);
}

void run(const Cpu& cpu, const Batch& batch, const AppendOp& op) {
    const Paged& cache = op.cache;
    for (const Span& span : batch.spans) {
        parallel_rows(cpu.pool, span.rows, op.x.cols, [&](int64_t row) {
            for (int64_t head = 0; head < cache.heads; head++) {
                uint8_t* to = cached_row(cache, span, head, span.position + row);
                const float* from = row_of(op.x, span.first_row + row) + head * cache.width;
                if (cache.format == Format::f16)
                    cpu.kernels.to_f16(to, from, cache.width);
                else
                    memcpy(to, from, size_t(cache.width) * sizeof(float));
            }
        });
    }
}

constexpr int64_t kMaxTileQueries = 48;

// The queries of one cached head, numbered row by row; a tile is a run of them.
struct QueryTile {
    int64_t cached_head, first, count;
};

// Online softmax, a page at a time. Pages lie at fixed positions and a masked position adds an exact
// zero, so a query's result does not depend on the tile or the span that it is in.
static void attend(const Cpu& cpu, const AttentionOp& op, const Span& span, const QueryTile& tile) {
    const int64_t heads = op.q.cols / op.keys.width, group = heads / op.keys.heads,
                  value_cols = op.y.cols / heads;
    const auto row = [&](int64_t i) { return (tile.first + i) / group; };
    const auto head = [&](int64_t i) { return tile.cached_head * group + (tile.first + i) % group; };
    const MatmulKernel& kernel = matmul_kernel(cpu, op.keys.format, true);
    const int64_t input_bytes = kernel.input_bytes(op.keys.width);

    alignas(64) uint8_t queries[kMaxTileQueries * kMaxKeyInputBytes];
    alignas(64) float sums[kMaxTileQueries * kMaxKeyWidth], scores[kMaxTileQueries][kPageRows];
    float top[kMaxTileQueries], total[kMaxTileQueries], keep[kMaxTileQueries];
    int64_t ends[kMaxTileQueries];
    for (int64_t i = 0; i < tile.count; i++) {
        const float* q = row_of(op.q, span.first_row + row(i)) + head(i) * op.keys.width;
        for (int64_t c = 0; c < op.keys.width; c++) sums[c] = q[c] * op.scale;
        kernel.prepare(queries + i * input_bytes, sums, op.keys.width);
        top[i] = -INFINITY, total[i] = 0, ends[i] = span.position + row(i) + 1;
    }
    const int64_t end = span.position + row(tile.count - 1) + 1;
    for (int64_t start = 0; start < end; start += kPageRows) {
        const int64_t positions = std::min(kPageRows, end - start);
        const auto page = [&](const Paged& cache) {
            return Weight{cache.format, cached_row(cache, span, tile.cached_head, start), nullptr, positions,
                          cache.width};
        };
        kernel.multiply({scores[0], kPageRows, page(op.keys), queries, input_bytes, nullptr, tile.count});
        for (int64_t i = 0; i < tile.count; i++) {
            const int64_t visible = std::clamp<int64_t>(ends[i] - start, 0, positions);
            const float new_top = std::max(top[i], cpu.kernels.max(scores[i], visible));
            keep[i] = std::exp(top[i] - new_top);
            total[i] = total[i] * keep[i] + cpu.kernels.exp(scores[i], visible, new_top);
            top[i] = new_top;
            std::fill(scores[i] + visible, scores[i] + positions, 0.0f);
        }
        cpu.kernels.blend({sums, value_cols, start > 0 ? keep : nullptr, scores[0], kPageRows, 1, tile.count,
                           page(op.values), value_cols});
    }
    for (int64_t i = 0; i < tile.count; i++) {
        float* y = row_of(op.y, span.first_row + row(i)) + head(i) * value_cols;
        for (int64_t c = 0; c < value_cols; c++) y[c] = sums[i * value_cols + c] / total[i];
    }
}

void run(const Cpu& cpu, const Batch& batch, const AttentionOp& op) {
    const int64_t cached_heads = op.keys.heads, group = op.q.cols / op.keys.width / cached_heads;
    for (const Span& span : batch.spans) {
        const int64_t queries = span.rows * group;
        const int64_t fair_share = ceil_div(queries * cached_heads, pool_threads(cpu.pool));
        const int64_t tile_queries = std::min({kMaxTileQueries, queries, fair_share});
        const int64_t tiles = ceil_div(queries, tile_queries);
        parallel_for(cpu.pool, cached_heads * tiles, [&](int64_t task) {
            const int64_t first = (tiles - 1 - task % tiles) * tile_queries;  // the longest first
            attend(cpu, op, span, {task / tiles, first, std::min(tile_queries, queries - first)});
        });
    }
}

}  // namespace spillway
