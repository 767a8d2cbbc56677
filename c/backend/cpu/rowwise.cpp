// The ops that treat each row alone.
#include <cmath>
#include <numeric>

#include "backend/cpu/cpu.h"

namespace spillway {

static float inverse_rms(const Cpu& cpu, const float* x, int64_t n, float eps) {
    return 1 / std::sqrt(cpu.kernels.dot(x, x, n) / float(n) + eps);
}

static void rms_norm(const Cpu& cpu, float* y, const float* x, Vector gain, float eps) {
    const float scale = inverse_rms(cpu, x, std::ssize(gain), eps);
    for (size_t i = 0; i < gain.size(); i++) y[i] = gain[i] * (x[i] * scale);
}

void run(const Cpu& cpu, const Batch& batch, const EmbedOp& op) {
    parallel_rows(cpu.pool, op.y.rows, op.y.cols, [&](int64_t row) {
        const Weight w = weight_rows(op.table, batch.tokens[row], 1);
        cpu.kernels.blend({row_of(op.y, row), 0, nullptr, &op.scale, 0, 0, 1, w, w.cols});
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
    parallel_rows(cpu.pool, op.y.rows, op.y.cols,
                  [&](int64_t row) { cpu.kernels.gate(row_of(op.y, row), row_of(op.gate, row), op.y.cols); });
}

void run(const Cpu& cpu, const Batch&, const RmsNormOp& op) {
    parallel_rows(cpu.pool, op.y.rows, op.y.cols, [&](int64_t row) {
        for (int64_t col = 0; col < op.y.cols; col += std::ssize(op.gain))
            rms_norm(cpu, row_of(op.y, row) + col, row_of(op.x, row) + col, op.gain, op.eps);
    });
}

void run(const Cpu& cpu, const Batch&, const CopyHeadTailsOp& op) {
    parallel_rows(cpu.pool, op.y.rows, op.heads * op.width, [&](int64_t row) {
        for (int64_t head = 1; head <= op.heads; head++)
            std::copy_n(row_of(op.x, row) + head * (op.x.cols / op.heads) - op.width, op.width,
                        row_of(op.y, row) + head * (op.y.cols / op.heads) - op.width);
    });
}

void run(const Cpu& cpu, const Batch&, const MixResidualsOp& op) {
    const int64_t width = op.x.cols, blocks = op.bank.cols / width;
    parallel_rows(cpu.pool, op.y.rows, width * (blocks + 1), [&](int64_t row) {
        const auto source = [&](int64_t b) {
            return b < blocks ? row_of(op.bank, row) + b * width : row_of(op.x, row);
        };
        float* y = row_of(op.y, row);
        float shares[kMaxResidualBlocks + 1];
        for (int64_t b = 0; b <= blocks; b++) {
            rms_norm(cpu, y, source(b), op.gain, op.eps);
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

static void route_row(const Cpu& cpu, const RouteOp& op, int64_t row) {
    const int64_t experts = op.logits.cols, top_k = op.routing.top_k;
    int32_t* ids = op.ids + row * top_k;
    float* weights = op.weights + row * top_k;
    float scores[kMaxExperts];
    std::copy_n(row_of(op.logits, row), experts, scores);
    if (!std::all_of(scores, scores + experts, [](float x) { return std::isfinite(x); })) {
        std::fill_n(ids, top_k, -1);
        return;
    }
    float total = 1;
    if (op.routing.scoring == Scoring::sigmoid)
        cpu.kernels.sigmoid(scores, experts);
    else
        total = cpu.kernels.exp(scores, experts, cpu.kernels.max(scores, experts));

    const auto rank_score = [&](int32_t e) { return scores[e] / total + (op.bias.empty() ? 0 : op.bias[e]); };
    int32_t order[kMaxExperts];
    std::iota(order, order + experts, 0);
    std::partial_sort(order, order + top_k, order + experts, [&](int32_t a, int32_t b) {
        return rank_score(a) != rank_score(b) ? rank_score(a) > rank_score(b) : a < b;
    });
    if (op.routing.normalize)
        total = std::accumulate(order, order + top_k, 0.0f,
                                [&](float sum, int32_t e) { return sum + scores[e]; }) +
                1e-20f;
    for (int64_t rank = 0; rank < top_k; rank++) {
        ids[rank] = order[rank];
        weights[rank] = scores[order[rank]] / total * op.routing.scale;
    }
}

void run(const Cpu& cpu, const Batch&, const RouteOp& op) {
    parallel_rows(cpu.pool, op.logits.rows, 16 * op.logits.cols,
                  [&](int64_t row) { route_row(cpu, op, row); });
}

}  // namespace spillway
