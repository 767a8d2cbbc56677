// Residual streams that are more than a sum: attention over depth, and hyper-connections.
#include "backend/cpu/cpu.h"

namespace spillway {

constexpr int64_t kSliceCols = 256;

void run(const Cpu& cpu, const Batch&, const MixResidualsOp& op) {
    const int64_t width = op.x.cols, blocks = op.bank.cols / width;
    parallel_rows(cpu.pool, op.y.rows, width * (blocks + 1), [&](int64_t row) {
        const auto source = [&](int64_t b) {
            return b < blocks ? row_of(op.bank, row) + b * width : row_of(op.x, row);
        };
        float* y = row_of(op.y, row);
        float shares[kMaxResidualBlocks + 1];
        for (int64_t b = 0; b <= blocks; b++) {
            rms_norm(cpu, y, source(b), width, op.gain, op.eps);
            shares[b] = cpu.kernels.dot(y, op.query.data(), width);
        }
        const float total = cpu.kernels.exp(shares, blocks + 1, cpu.kernels.max(shares, blocks + 1));
        std::fill_n(y, width, 0.0f);
        for (int64_t b = 0; b <= blocks; b++) {
            const float *v = source(b), share = shares[b] / total;
            for (int64_t i = 0; i < width; i++) y[i] += share * v[i];
        }
    });
}

static void normalize(float* values, int64_t n, int64_t stride, float eps) {
    float total = 0;
    for (int64_t i = 0; i < n; i++) total += values[i * stride];
    for (int64_t i = 0; i < n; i++) values[i * stride] /= total + eps;
}

static void sinkhorn(const Cpu& cpu, float* c, int64_t m, int64_t rounds, float eps) {
    for (float* row = c; row < c + m * m; row += m) {
        const float total = cpu.kernels.exp(row, m, cpu.kernels.max(row, m));
        for (int64_t k = 0; k < m; k++) row[k] = row[k] / total + eps;
    }
    for (int64_t round = 0; round < rounds; round++) {
        for (int64_t j = 0; j < m && round > 0; j++) normalize(c + j * m, m, 1, eps);
        for (int64_t k = 0; k < m; k++) normalize(c + k, m, m, eps);
    }
}

static void weighted_sum(const Cpu& cpu, float* y, const float* weights, const Weight& streams) {
    cpu.kernels.transposed_matmul({y, 0, nullptr, weights, 0, 1, 1, streams, streams.cols});
}

void run(const Cpu& cpu, const Batch&, const ReadStreamsOp& op) {
    const int64_t width = op.y.cols, m = op.streams.cols / width;
    parallel_rows(cpu.pool, op.y.rows, op.streams.cols, [&](int64_t row) {
        float* mix = row_of(op.mix, row);
        const float* all = row_of(op.streams, row);
        const float size =
            std::sqrt(cpu.kernels.dot(all, all, op.streams.cols) / float(op.streams.cols) + op.norm_eps);
        for (int64_t i = 0; i < op.mix.cols; i++)
            mix[i] = mix[i] / size * op.scale[std::min<int64_t>(i / m, 2)] + op.base[i];
        cpu.kernels.sigmoid(mix, std::min(2 * m, op.mix.cols));
        for (int64_t j = 0; j < m; j++) mix[j] += op.eps;
        if (op.y.data) weighted_sum(cpu, row_of(op.y, row), mix, as_weight(all, m, width));
        for (int64_t k = m; k < std::min(2 * m, op.mix.cols); k++)
            mix[k] = mix[k] * op.post_scale + op.post_eps;
        if (op.mix.cols > 2 * m) sinkhorn(cpu, mix + 2 * m, m, op.sinkhorn_rounds, op.eps);
    });
}

static void write_unmixed(const Cpu& cpu, const WriteStreamsOp& op, int64_t row) {
    const int64_t width = op.x.cols, m = op.streams.cols / width;
    const float *x = row_of(op.x, row), *mix = row_of(op.mix, row);
    for (int64_t k = 0; k < m; k++) {
        float post = op.mix.cols == m ? 2 : mix[m + k];
        if (op.mix.cols == m) cpu.kernels.gate(&post, mix + k, 1);
        float* stream = row_of(op.streams, row) + k * width;
        for (int64_t i = 0; i < width; i++) stream[i] += post * x[i];
    }
}

// post and C lie together as the [1 + M, M] weights of x and the old streams.
void run(const Cpu& cpu, const Batch&, const WriteStreamsOp& op) {
    const int64_t width = op.x.cols, m = op.streams.cols / width;
    parallel_rows(cpu.pool, op.x.rows, op.streams.cols, [&](int64_t row) {
        if (op.mix.cols <= 2 * m) return write_unmixed(cpu, op, row);
        for (int64_t col = 0; col < width; col += kSliceCols) {
            const int64_t cols = std::min(kSliceCols, width - col);
            float sources[(1 + kMaxStreams) * kSliceCols], *streams = row_of(op.streams, row) + col;
            std::copy_n(row_of(op.x, row) + col, cols, sources);
            for (int64_t j = 0; j < m; j++) std::copy_n(streams + j * width, cols, sources + (1 + j) * cols);
            cpu.kernels.transposed_matmul({streams, width, nullptr, row_of(op.mix, row) + m, 1, m, m,
                                           as_weight(sources, 1 + m, cols), cols});
        }
    });
}

static void sum_gated(const Cpu& cpu, const SumStreamsOp& op, int64_t row) {
    const int64_t width = op.y.cols;
    float* y = row_of(op.y, row);
    std::fill_n(y, width, 0.0f);
    for (int64_t first = 0; first < op.streams.cols; first += width) {
        for (int64_t col = 0; col < width; col += kSliceCols) {
            const int64_t cols = std::min(kSliceCols, width - col);
            float gated[kSliceCols];
            std::copy_n(row_of(op.streams, row) + first + col, cols, gated);
            cpu.kernels.gate(gated, row_of(op.weights, row) + first + col, cols);
            for (int64_t i = 0; i < cols; i++) y[col + i] += gated[i];
        }
    }
}

void run(const Cpu& cpu, const Batch&, const SumStreamsOp& op) {
    const int64_t width = op.y.cols, m = op.streams.cols / width;
    float even[kMaxStreams];
    std::fill_n(even, m, 1 / float(m));
    parallel_rows(cpu.pool, op.y.rows, op.streams.cols, [&](int64_t row) {
        if (op.weights.cols > m) return sum_gated(cpu, op, row);
        weighted_sum(cpu, row_of(op.y, row), op.weights.data ? row_of(op.weights, row) : even,
                     as_weight(row_of(op.streams, row), m, width));
    });
}

// The gate of the stream that begins at column `first`.
static float stream_gate(const Cpu& cpu, const GateStreamsOp& op, int64_t row, int64_t first) {
    const int64_t width = op.value.cols;
    const float *x = row_of(op.streams, row) + first, *key = row_of(op.keys, row) + first;
    float a = 0;
    for (int64_t col = 0; col < width; col += kSliceCols) {
        const int64_t cols = std::min(kSliceCols, width - col);
        float scaled[kSliceCols];
        for (int64_t i = 0; i < cols; i++)
            scaled[i] = x[col + i] * op.stream_gain[first + col + i] * op.key_gain[first + col + i];
        a += cpu.kernels.dot(scaled, key + col, cols);
    }
    for (const float* v : {x, key}) a /= std::sqrt(cpu.kernels.dot(v, v, width) / float(width) + op.eps);
    a /= std::sqrt(float(width));
    float gate = a == 0 ? 0 : std::copysign(std::sqrt(std::max(std::fabs(a), 1e-6f)), a);
    cpu.kernels.sigmoid(&gate, 1);
    return gate;
}

void run(const Cpu& cpu, const Batch&, const GateStreamsOp& op) {
    const int64_t width = op.value.cols;
    parallel_rows(cpu.pool, op.y.rows, op.y.cols, [&](int64_t row) {
        for (int64_t first = 0; first < op.y.cols; first += width) {
            const float gate = stream_gate(cpu, op, row, first), *value = row_of(op.value, row);
            float* y = row_of(op.y, row) + first;
            for (int64_t i = 0; i < width; i++) y[i] = op.add ? y[i] + gate * value[i] : gate * value[i];
        }
    });
}

}  // namespace spillway
