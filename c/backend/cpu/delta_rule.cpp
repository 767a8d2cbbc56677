// The two ops of linear attention that carry state: the short convolution and the recurrence.
#include <cmath>

#include "backend/cpu/cpu.h"

namespace spillway {

constexpr int64_t kConvChannels = 512;  // in one task

static void convolve(const Cpu& cpu, const ShortConvOp& op, const Span& span, int64_t first,
                     int64_t channels) {
    const int64_t n = std::ssize(op.taps) / op.y.cols;
    float taps[kMaxConvTaps][kConvChannels];
    for (int64_t c = 0; c < channels; c++)
        for (int64_t j = 0; j < n; j++) taps[j][c] = op.taps[(first + c) * n + j];
    for (int64_t row = 0; row < span.rows; row++) {
        float* y = row_of(op.y, span.first_row + row) + first;
        std::fill_n(y, channels, 0.0f);
        for (int64_t j = 0; j < n; j++) {
            const int64_t position = span.position + row - (n - 1 - j) * op.dilation;
            if (position < 0) continue;
            const float* x = recent_row(op.input, span, position) + first;
            for (int64_t c = 0; c < channels; c++) y[c] += taps[j][c] * x[c];
        }
        cpu.kernels.gate(y, y, channels);
    }
}

void run(const Cpu& cpu, const Batch& batch, const ShortConvOp& op) {
    const int64_t slices = ceil_div(op.y.cols, kConvChannels);
    parallel_for(cpu.pool, std::ssize(batch.spans) * slices, [&](int64_t task) {
        const int64_t first = task % slices * kConvChannels;
        convolve(cpu, op, batch.spans[task / slices], first, std::min(kConvChannels, op.y.cols - first));
    });
}

// The recurrence, a chunk of rows at a time, so that S is read and written once a chunk by matmuls. With a_i
// = exp(g_i), S the state before the chunk, decay_i = a_0 ... a_i, and k_j(i) the key of row j times a_(j+1)
// ... a_i:
//   u_i = beta_i (v_i - S^T (decay_i k_i) - sum over j <  i of (k_i . k_j(i)) u_j)
//   y_i =               S^T (decay_i q_i) + sum over j <= i of (q_i . k_j(i)) u_j
//   S  := diag(decay_last) S + sum over j of k_j(last) u_j^T
// Decays are only ever multiplied, never divided out, so nothing overflows. A chunk of one row is the
// plain recurrence.
constexpr int64_t kChunkRows = 16;
constexpr int64_t kDim = kMaxRecurrentDim;

struct Update {  // S := diag(decay) S + sum over j of keys[j] values[j]^T
    float decay[kDim];
    float keys[kChunkRows * kDim], values[kChunkRows * kDim];  // [rows, dim]
};

struct Head {
    const Cpu& cpu;
    const DeltaRuleOp& op;
    int64_t index, dim;
    float* state;  // [dim, dim]
};

static void apply(const Head& h, const float* decay, const float* keys, const float* values, int64_t rows) {
    h.cpu.kernels.transposed_matmul(
        {h.state, h.dim, decay, keys, 1, h.dim, h.dim, as_weight(values, rows, h.dim), h.dim});
}

static void normalize(const Head& h, float* y, const Tensor& from, int64_t row, float length) {
    const float* x = row_of(from, row) + h.index / (h.op.v.cols / from.cols) * h.dim;
    const float scale = length / std::sqrt(h.cpu.kernels.dot(x, x, h.dim) + 1e-6f);
    for (int64_t c = 0; c < h.dim; c++) y[c] = x[c] * scale;
}

// a = exp(g)
static void row_decay(const Head& h, float* a, int64_t row) {
    const float rate = std::exp(h.op.a_log[h.index]), lower_bound = h.op.lower_bound;
    const int64_t n = h.op.decay.cols / h.op.state.heads;
    const float *z = row_of(h.op.decay, row) + h.index * n, *bias = &h.op.decay_bias[h.index * n];
    if (lower_bound != 0) {
        for (int64_t c = 0; c < n; c++) a[c] = rate * (z[c] + bias[c]);
        h.cpu.kernels.sigmoid(a, n);
        for (int64_t c = 0; c < n; c++) a[c] *= lower_bound;
    } else {
        for (int64_t c = 0; c < n; c++) a[c] = -rate * softplus(z[c] + bias[c]);
    }
    h.cpu.kernels.exp(a, n, 0);
    std::fill(a + n, a + h.dim, a[0]);
}

// x *= a. Tiny results are flushed to zero before they can become slow denormals.
static void fade(float* x, const float* a, int64_t dim) {
    for (int64_t c = 0; c < dim; c++) {
        const float faded = x[c] * a[c];
        x[c] = std::fabs(faded) < 1e-20f ? 0 : faded;
    }
}

static void run_chunk(const Head& h, int64_t first_row, int64_t rows, Update& update) {
    const Kernels& kernels = h.cpu.kernels;
    const int64_t d = h.dim;
    alignas(64) float probes[2 * kChunkRows * kDim],
        recalled[2 * kChunkRows * kDim];  // k, then q, of each row
    alignas(64) float a[kDim], q[kDim];
    float key_overlap[kChunkRows][kChunkRows], query_overlap[kChunkRows][kChunkRows];
    std::fill_n(update.decay, d, 1.0f);
    for (int64_t i = 0; i < rows; i++) {
        float* k = update.keys + i * d;
        normalize(h, k, h.op.k, first_row + i, 1);
        normalize(h, q, h.op.q, first_row + i, 1 / std::sqrt(float(d)));
        row_decay(h, a, first_row + i);
        fade(update.decay, a, d);
        for (int64_t j = 0; j < i; j++) {
            fade(update.keys + j * d, a, d);
            key_overlap[i][j] = -kernels.dot(k, update.keys + j * d, d);
        }
        for (int64_t j = 0; j <= i; j++) query_overlap[i][j] = kernels.dot(q, update.keys + j * d, d);
        for (int64_t c = 0; c < d; c++) probes[2 * i * d + c] = update.decay[c] * k[c];
        for (int64_t c = 0; c < d; c++) probes[(2 * i + 1) * d + c] = update.decay[c] * q[c];
    }
    kernels.transposed_matmul({recalled, d, nullptr, probes, d, 1, 2 * rows, as_weight(h.state, d, d), d});

    const float one = 1;
    for (int64_t i = 0; i < rows; i++) {
        const float* v = row_of(h.op.v, first_row + i) + h.index * d;
        const float beta = 1 / (1 + std::exp(-row_of(h.op.beta, first_row + i)[h.index]));
        float *u = update.values + i * d, *y = row_of(h.op.y, first_row + i) + h.index * d;
        for (int64_t c = 0; c < d; c++) u[c] = v[c] - recalled[2 * i * d + c];
        kernels.transposed_matmul({u, 0, &one, key_overlap[i], 0, 1, 1, as_weight(update.values, i, d), d});
        for (int64_t c = 0; c < d; c++) u[c] *= beta;
        std::copy_n(recalled + (2 * i + 1) * d, d, y);
        kernels.transposed_matmul(
            {y, 0, &one, query_overlap[i], 0, 1, 1, as_weight(update.values, i + 1, d), d});
    }
    apply(h, update.decay, update.keys, update.values, rows);
}

static void run_head(const Cpu& cpu, const DeltaRuleOp& op, const Span& span, int64_t index) {
    const Recurrent& r = op.state;
    const int64_t d = r.dim;
    Head h = {cpu, op, index, d, reinterpret_cast<float*>(span.fixed + r.offset_bytes) + index * d * d};
    const auto logged = [&](int64_t position) {
        return reinterpret_cast<float*>(span.fixed + r.log_offset_bytes) +
               (index * r.log_rows + position % r.log_rows) * 3 * d;
    };
    prefetch(as_weight(h.state, d, d));
    if (span.committed == 0) std::fill_n(h.state, d * d, 0.0f);
    for (int64_t position = span.committed; position < span.position; position++)
        apply(h, logged(position), logged(position) + d, logged(position) + 2 * d, 1);

    alignas(64) float trial_state[kDim * kDim];
    if (span.speculative) h.state = std::copy_n(h.state, d * d, trial_state) - d * d;
    const int64_t chunk_rows = span.rows <= kShortSpanRows ? 1 : kChunkRows;
    alignas(64) Update update;
    for (int64_t row = 0; row < span.rows; row += chunk_rows) {
        run_chunk(h, span.first_row + row, std::min(chunk_rows, span.rows - row), update);
        if (!span.speculative) continue;
        float* log = logged(span.position + row);
        for (const float* part : {update.decay, update.keys, update.values}) log = std::copy_n(part, d, log);
    }
}

void run(const Cpu& cpu, const Batch& batch, const DeltaRuleOp& op) {
    parallel_for(cpu.pool, std::ssize(batch.spans) * op.state.heads, [&](int64_t task) {
        run_head(cpu, op, batch.spans[task / op.state.heads], task % op.state.heads);
    });
}

}  // namespace spillway
