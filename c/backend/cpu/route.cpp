// Choosing each row's experts.
#include <cmath>
#include <numeric>

#include "backend/cpu/cpu.h"

namespace spillway {

static void score(const Cpu& cpu, Scoring scoring, const float* logits, float* x, int64_t n) {
    std::copy_n(logits, n, x);
    if (scoring == Scoring::sigmoid) {
        cpu.kernels.sigmoid(x, n);
    } else if (scoring == Scoring::softmax) {
        const float total = cpu.kernels.exp(x, n, cpu.kernels.max(logits, n));
        for (int64_t i = 0; i < n; i++) x[i] /= total;
    } else {
        for (int64_t i = 0; i < n; i++) x[i] = std::sqrt(softplus(x[i]));
    }
}

// order[0, count) becomes the indices of the highest of `n` values: best first, the lower index on a tie.
static void rank(const float* values, int64_t n, int64_t count, int32_t* order) {
    std::iota(order, order + n, 0);
    std::partial_sort(order, order + count, order + n, [&](int32_t a, int32_t b) {
        return values[a] != values[b] ? values[a] > values[b] : a < b;
    });
}

static void drop_groups(float* biased, int64_t experts, const Routing& routing) {
    const int64_t size = experts / routing.groups;
    float merits[kMaxExperts];
    int32_t order[kMaxExperts];
    for (int64_t g = 0; g < routing.groups; g++) {
        rank(biased + g * size, size, 2, order);
        merits[g] = biased[g * size + order[0]] + biased[g * size + order[1]];
    }
    rank(merits, routing.groups, routing.kept_groups, order);
    for (int64_t i = routing.kept_groups; i < routing.groups; i++)
        std::fill_n(biased + order[i] * size, size, -INFINITY);
}

static bool all_finite(const float* x, int64_t n) {
    return std::all_of(x, x + n, [](float v) { return std::isfinite(v); });
}

static bool choose_by_score(const RouteOp& op, const float* scores, int32_t* ids) {
    const int64_t experts = op.logits.cols;
    float biased[kMaxExperts];
    for (int64_t e = 0; e < experts; e++) biased[e] = scores[e] + (op.bias.empty() ? 0 : op.bias[e]);
    if (!all_finite(biased, experts)) return false;
    if (op.routing.groups > 1) drop_groups(biased, experts, op.routing);
    int32_t order[kMaxExperts];
    rank(biased, experts, op.routing.top_k, order);
    std::copy_n(order, op.routing.top_k, ids);
    return true;
}

static bool choose_by_token(const RouteOp& op, int32_t token, int32_t* ids) {
    for (int64_t i = 0; i < op.routing.top_k; i++) {
        const int64_t id = table_entry(op.table, token * op.routing.top_k + i);
        if (id < 0 || id >= op.logits.cols) return false;
        ids[i] = int32_t(id);
    }
    return true;
}

void run(const Cpu& cpu, const Batch& batch, const RouteOp& op) {
    const int64_t experts = op.logits.cols, top_k = op.routing.top_k;
    parallel_rows(cpu.pool, op.logits.rows, 16 * experts, [&](int64_t row) {
        int32_t* ids = op.ids + row * top_k;
        float scores[kMaxExperts];
        score(cpu, op.routing.scoring, row_of(op.logits, row), scores, experts);
        const bool chosen =
            all_finite(row_of(op.logits, row), experts) &&
            (op.table ? choose_by_token(op, batch.tokens[row], ids) : choose_by_score(op, scores, ids));
        if (!chosen) return void(std::fill_n(ids, top_k, -1));
        float total = 1e-20f;
        for (int64_t i = 0; i < top_k; i++) total += scores[ids[i]];
        for (int64_t i = 0; i < top_k; i++)
            op.weights[row * top_k + i] =
                scores[ids[i]] / (op.routing.normalize ? total : 1) * op.routing.scale;
    });
}

}  // namespace spillway
