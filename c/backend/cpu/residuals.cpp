// Residual streams that are more than a sum: attention over depth, and hyper-connections.
#include "backend/cpu/cpu.h"

namespace spillway {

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
        cpu.kernels.transposed_matmul({row_of(op.y, row), 0, nullptr, mix, 0, 1, 1,
                                       as_weight(row_of(op.streams, row), m, width), width});
        if (op.mix.cols == m) return;
        for (int64_t k = 0; k < m; k++) mix[m + k] *= 2;
        sinkhorn(cpu, mix + 2 * m, m, op.sinkhorn_rounds, op.eps);
    });
}

// post and C lie together as the [1 + M, M] weights of x and the old streams.
void run(const Cpu& cpu, const Batch&, const WriteStreamsOp& op) {
    constexpr int64_t kSliceCols = 256;
    const int64_t width = op.x.cols, m = op.streams.cols / width;
    parallel_rows(cpu.pool, op.x.rows, op.streams.cols, [&](int64_t row) {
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

}  // namespace spillway
