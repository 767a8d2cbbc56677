// The ops that write paged and ring state.
#include <cstring>

#include "backend/cpu/cpu.h"

namespace spillway {

static void store_row(const Cpu& cpu, const Paged& cache, const Span& span, int64_t head, int64_t row,
                      const float* x) {
    uint8_t* to = cached_row(cache, span, head, row);
    if (cache.format == Format::f16)
        cpu.kernels.to_f16(to, x, cache.width);
    else
        memcpy(to, x, size_t(cache.width) * sizeof(float));
}

void run(const Cpu& cpu, const Batch& batch, const AppendOp& op) {
    for (const Span& span : batch.spans) {
        parallel_rows(cpu.pool, span.rows, op.x.cols, [&](int64_t row) {
            for (int64_t head = 0; head < op.cache.heads; head++)
                store_row(cpu, op.cache, span, head, span.position + row,
                          row_of(op.x, span.first_row + row) + head * op.cache.width);
        });
    }
}

void run(const Cpu& cpu, const Batch& batch, const RememberOp& op) {
    const Ring& ring = op.recent.ring;
    for (const Span& span : batch.spans) {
        const int64_t last = span.position + span.rows - 1;
        parallel_rows(cpu.pool, std::min(span.rows, ring.rows), ring.width, [&](int64_t back) {
            std::copy_n(recent_row(op.recent, span, last - back), ring.width,
                        ring_row(ring, span, last - back));
        });
    }
}

void run(const Cpu& cpu, const Batch& batch, const PreviousOp& op) {
    for (const Span& span : batch.spans) {
        parallel_rows(cpu.pool, span.rows, op.y.cols, [&](int64_t row) {
            float* y = row_of(op.y, span.first_row + row);
            if (const int64_t position = span.position + row; position > 0)
                std::copy_n(recent_row(op.recent, span, position - 1), op.y.cols, y);
            else
                std::fill_n(y, op.y.cols, 0.0f);
        });
    }
}

static void compress_block(const Cpu& cpu, const CompressOp& op, const Span& span, int64_t block) {
    const int64_t ratio = op.cache.ratio, width = op.cache.width, cols = op.values.x.cols,
                  start = block * ratio;
    const int64_t last = start + ratio - 1;
    const int64_t first = op.is_pooled ? last : cols > width && block > 0 ? start - ratio : start;
    const auto column = [&](int64_t position) { return position < start ? 0 : cols - width; };
    float gates[kMaxKeyWidth], top[kMaxKeyWidth], total[kMaxKeyWidth], pooled[kMaxKeyWidth];
    const auto read_gates = [&](int64_t position) {
        std::fill_n(gates, width, 0.0f);
        if (op.gates.x.data)
            std::copy_n(recent_row(op.gates, span, position) + column(position), width, gates);
        if (op.position_bias.empty()) return;
        const float* bias = &op.position_bias[position % ratio * cols + column(position)];
        for (int64_t c = 0; c < width; c++) gates[c] += bias[c];
    };
    for (int64_t c = 0; c < width; c++) {
        top[c] = -INFINITY;
        total[c] = pooled[c] = 0;
    }
    for (int64_t position = first; position < start + ratio; position++) {
        read_gates(position);
        for (int64_t c = 0; c < width; c++) top[c] = std::max(top[c], gates[c]);
    }
    for (int64_t position = first; position < start + ratio; position++) {
        read_gates(position);
        for (int64_t c = 0; c < width; c++) gates[c] -= top[c];
        cpu.kernels.exp(gates, width, 0);
        const float* v = recent_row(op.values, span, position) + column(position);
        for (int64_t c = 0; c < width; c++) {
            total[c] += gates[c];
            pooled[c] += gates[c] * v[c];
        }
    }
    for (int64_t c = 0; c < width; c++) pooled[c] /= total[c];
    if (!op.gain.empty()) rms_norm(cpu, pooled, pooled, width, op.gain, op.eps);
    if (op.y.data) std::copy_n(pooled, width, row_of(op.y, span.first_row + last - span.position));
    rotate(pooled, width, op.rotation, start);
    store_row(cpu, op.cache, span, 0, block, pooled);
}

void run(const Cpu& cpu, const Batch& batch, const CompressOp& op) {
    if (op.y.data)
        parallel_rows(cpu.pool, op.y.rows, op.y.cols,
                      [&](int64_t row) { std::fill_n(row_of(op.y, row), op.y.cols, 0.0f); });
    for (const Span& span : batch.spans) {
        const int64_t ratio = op.cache.ratio, first = span.position / ratio;
        parallel_rows(cpu.pool, (span.position + span.rows) / ratio - first, ratio * op.values.x.cols,
                      [&](int64_t i) { compress_block(cpu, op, span, first + i); });
    }
}

}  // namespace spillway
