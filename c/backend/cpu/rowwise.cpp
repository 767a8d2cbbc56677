// The ops that treat each row alone.
#include <cmath>
#include <numeric>

#include "backend/cpu/cpu.h"

namespace spillway {

void rms_norm(const Cpu& cpu, float* y, const float* x, int64_t n, Vector gain, float eps) {
    const float scale = 1 / std::sqrt(cpu.kernels.dot(x, x, n) / float(n) + eps);
    for (int64_t i = 0; i < n; i++) y[i] = gain.empty() ? x[i] * scale : gain[i] * (x[i] * scale);
}

void run(const Cpu& cpu, const Batch& batch, const EmbedOp& op) {
    parallel_rows(cpu.pool, op.y.rows, op.y.cols, [&](int64_t row) {
        const Weight w = weight_rows(op.table, batch.tokens[row], 1);
        cpu.kernels.transposed_matmul({row_of(op.y, row), 0, nullptr, &op.scale, 0, 0, 1, w, w.cols});
    });
}

void run(const Cpu& cpu, const Batch& batch, const PickOutputsOp& op) {
    parallel_rows(cpu.pool, op.y.rows, op.y.cols, [&](int64_t row) {
        std::copy_n(row_of(op.x, batch.output_rows[row]), op.y.cols, row_of(op.y, row));
    });
}

void run(const Cpu& cpu, const Batch&, const ScaleOp& op) {
    parallel_rows(cpu.pool, op.y.rows, op.y.cols, [&](int64_t row) {
        float* y = row_of(op.y, row);
        const float *x = row_of(op.x, row), scale = op.scale;
        for (int64_t i = 0; i < op.y.cols; i++) y[i] = op.add ? y[i] + scale * x[i] : scale * x[i];
    });
}

void run(const Cpu& cpu, const Batch&, const GateOp& op) {
    const int64_t width = op.y.cols / op.heads, gate_width = op.gate.cols / op.heads;
    parallel_rows(cpu.pool, op.y.rows, op.y.cols, [&](int64_t row) {
        float* y = row_of(op.y, row);
        const float* gate = row_of(op.gate, row);
        if (op.gate.cols == 1) {
            float factor = op.is_silu ? *gate : 1;
            cpu.kernels.gate(&factor, gate, 1);
            for (int64_t i = 0; i < op.y.cols; i++) y[i] *= factor;
            return;
        }
        for (int64_t head = 0; head < op.heads; head++) {
            const float* z = gate + (head + 1) * gate_width - width;
            cpu.kernels.gate(y + head * width, z, width);
            if (op.is_silu)
                for (int64_t i = 0; i < width; i++) y[head * width + i] *= z[i];
        }
    });
}

void run(const Cpu& cpu, const Batch&, const RmsNormOp& op) {
    const int64_t runs = op.y.cols / op.width, x_width = op.x.cols / runs;
    parallel_rows(cpu.pool, op.y.rows, op.y.cols, [&](int64_t row) {
        for (int64_t i = 0; i < runs; i++)
            rms_norm(cpu, row_of(op.y, row) + i * op.width, row_of(op.x, row) + i * x_width, op.width,
                     op.gain.subspan(std::ssize(op.gain) > op.width ? i * op.width : 0), op.eps);
    });
}

void run(const Cpu& cpu, const Batch&, const LayerNormOp& op) {
    const int64_t n = op.x.cols;
    parallel_rows(cpu.pool, op.y.rows, n, [&](int64_t row) {
        float* y = row_of(op.y, row);
        const float *x = row_of(op.x, row), mean = std::accumulate(x, x + n, 0.0f) / float(n);
        for (int64_t i = 0; i < n; i++) y[i] = x[i] - mean;
        rms_norm(cpu, y, y, n, op.gain, op.eps);
        for (int64_t i = 0; i < n; i++) y[i] += op.bias[i];
    });
}

void run(const Cpu& cpu, const Batch&, const CopyHeadTailsOp& op) {
    parallel_rows(cpu.pool, op.y.rows, op.heads * op.width, [&](int64_t row) {
        for (int64_t head = 1; head <= op.heads; head++)
            std::copy_n(row_of(op.x, row) + head * (op.x.cols / op.heads) - op.width, op.width,
                        row_of(op.y, row) + head * (op.y.cols / op.heads) - op.width);
    });
}

// Applies rope to every head of a row. A negative position rotates backwards.
void rotate(float* x, int64_t cols, const Rotation& rotation, int64_t position) {
    const int64_t n = std::ssize(rotation.frequencies);
    if (n == 0) return;
    const int64_t step = rotation.interleaved ? 2 : 1, partner = rotation.interleaved ? 1 : n;
    float cosines[kMaxKeyWidth / 2], sines[kMaxKeyWidth / 2];
    for (int64_t i = 0; i < n; i++)
        sincosf(float(position) * rotation.frequencies[i], sines + i, cosines + i);
    for (int64_t col = rotation.first_col; col < cols; col += rotation.head_cols) {
        for (int64_t i = 0; i < n; i++) {
            float &first = x[col + i * step], &second = x[col + i * step + partner];
            const float a = first, b = second;
            first = a * cosines[i] - b * sines[i];
            second = b * cosines[i] + a * sines[i];
        }
    }
}

void run(const Cpu& cpu, const Batch& batch, const RopeOp& op) {
    for (const Span& span : batch.spans) {
        parallel_rows(cpu.pool, span.rows, op.x.cols, [&](int64_t row) {
            rotate(row_of(op.x, span.first_row + row), op.x.cols, op.rotation, span.position + row);
        });
    }
}

}  // namespace spillway
