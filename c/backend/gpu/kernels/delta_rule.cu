// Kimi Delta Attention. A block holds one head's state in its registers for a whole span, so the state
// crosses memory once. Eight neighbouring threads share some columns of the state, and split its keys.
// Short spans take the plain recurrence row by row. Long ones take a chunk of rows at a time, by the
// equations in cpu/delta_rule.cpp.
#include "backend/gpu/kernels/delta_rule.h"
#include "backend/gpu/kernels/float4.h"

namespace spillway {

constexpr int kDeltaThreads = 512, kParts = 8;

template <int D>
struct Chunk {  // zeros pad the dimension to D
    static constexpr int kRows = 2048 / D;
    Float4 decay[kRows][D / 4], k[kRows][D / 4], q[kRows][D / 4];
    float v[kRows][D], beta[kRows];

    // For long spans.
    float key_overlap[kRows][kRows], query_overlap[kRows][kRows], recalled[kRows][D];
    Float4 whole_decay[D / 4];
};

template <int D>
struct State {
    static constexpr int kFloat4s = D / 4 / kParts, kCols = D * kParts / kDeltaThreads;
    Float4 s[kCols][kFloat4s];

    // body(its value, key, column) for all that this thread holds.
    template <class Body>
    __device__ __forceinline__ void visit(int dim, const Body& body) {
#pragma unroll
        for (int i = 0; i < 4 * kFloat4s * kCols; i++) {
            const int key = (i / kCols / 4 * kParts + threadIdx.x % kParts) * 4 + i / kCols % 4,
                      col = threadIdx.x / kParts * kCols + i % kCols;
            if (key < dim && col < dim) body(s[i % kCols][i / kCols / 4].v[i / kCols % 4], key, col);
        }
    }
};

template <int D>
DEVICE void prepare_row(Chunk<D>& chunk, int i, const DeltaRuleOp& op, int row, int head) {
    const int dim = int(op.state.dim), lane = threadIdx.x % kWarpSize, first = head * dim;
    const float rate = expf(op.a_log.data()[head]);
    float k[D / kWarpSize], q[D / kWarpSize], v[D / kWarpSize], z[D / kWarpSize], k_squares = 0,
                                                                                  q_squares = 0;
#pragma unroll
    for (int j = 0; j < D / kWarpSize; j++) {
        const int c = lane + j * kWarpSize;
        const auto at = [&](const float* values) { return c < dim ? values[first + c] : 0; };
        k[j] = at(row_of(op.k, row));
        q[j] = at(row_of(op.q, row));
        v[j] = at(row_of(op.v, row));
        z[j] = at(row_of(op.decay, row)) + at(op.decay_bias.data());
        k_squares = fmaf(k[j], k[j], k_squares);
        q_squares = fmaf(q[j], q[j], q_squares);
    }
    if (lane == 0) chunk.beta[i] = sigmoid(row_of(op.beta, row)[head]);
    const float k_scale = 1 / sqrtf(warp_sum(k_squares) + 1e-6f),
                q_scale = 1 / sqrtf((warp_sum(q_squares) + 1e-6f) * float(dim));
#pragma unroll
    for (int j = 0; j < D / kWarpSize; j++) {
        const int c = lane + j * kWarpSize;
        chunk.decay[i][c / 4].v[c % 4] =
            expf(op.lower_bound != 0 ? op.lower_bound * sigmoid(rate * z[j]) : -rate * softplus(z[j]));
        chunk.k[i][c / 4].v[c % 4] = k[j] * k_scale;
        chunk.q[i][c / 4].v[c % 4] = q[j] * q_scale;
        chunk.v[i][c] = v[j];
    }
}

// Row i of the chunk. `y` and `log` are the head's; the log may be null.
template <int D>
DEVICE void advance(State<D>& state, const Chunk<D>& chunk, int i, int dim, float* y, float* log) {
    constexpr int kFloat4s = State<D>::kFloat4s, kCols = State<D>::kCols;
    const int part = threadIdx.x % kParts, first_col = threadIdx.x / kParts * kCols;
    Float4 k[kFloat4s];
    float u[kCols] = {}, out[kCols] = {};
#pragma unroll
    for (int f = 0; f < kFloat4s; f++) {
        const Float4 decay = chunk.decay[i][f * kParts + part];
        k[f] = chunk.k[i][f * kParts + part];
#pragma unroll
        for (int c = 0; c < kCols; c++) u[c] = dot(state.s[c][f] = state.s[c][f] * decay, k[f], u[c]);
    }
#pragma unroll
    for (int c = 0; c < kCols; c++)
        u[c] = chunk.beta[i] * (chunk.v[i][first_col + c] - warp_sum(u[c], kParts));
#pragma unroll
    for (int f = 0; f < kFloat4s; f++) {
        const Float4 q = chunk.q[i][f * kParts + part];
#pragma unroll
        for (int c = 0; c < kCols; c++)
            out[c] = dot(state.s[c][f] = multiply_add(k[f], u[c], state.s[c][f]), q, out[c]);
    }
#pragma unroll
    for (int c = 0; c < kCols; c++) {
        const int col = first_col + c;
        out[c] = warp_sum(out[c], kParts);
        if (part > 0 || col >= dim) continue;
        y[col] = out[c];
        if (log) {
            log[col] = chunk.decay[i][col / 4].v[col % 4];
            log[dim + col] = chunk.k[i][col / 4].v[col % 4];
            log[2 * dim + col] = u[c];
        }
    }
}

// Over each kWidth neighbours: the lower half of them get the sum of a, and the upper half that of b.
template <int kWidth>
DEVICE float sum_both(float a, float b) {
    const bool is_upper = threadIdx.x & kWidth / 2;
    return warp_sum((is_upper ? b : a) + exchange(is_upper ? a : b, kWidth / 2), kWidth / 2);
}

// Warp j follows key j through the later rows. Afterwards k and q are decayed from the chunk's start to their
// row, and `decay` holds each key decayed to the chunk's end.
template <int D>
DEVICE void find_overlaps(Chunk<D>& chunk, int count) {
    constexpr int kFloat4s = D / 4 / kWarpSize;
    const int j = threadIdx.x / kWarpSize, first = threadIdx.x % kWarpSize * kFloat4s;
    Float4 key[kFloat4s], so_far[kFloat4s];
#pragma unroll
    for (int f = 0; f < kFloat4s && j < count; f++) {
        key[f] = chunk.k[j][first + f];
        so_far[f] = chunk.decay[0][first + f];
        for (int i = 1; i <= j; i++) so_far[f] = so_far[f] * chunk.decay[i][first + f];
    }
#pragma unroll 2
    for (int i = j; i < count; i++) {
        float with_key = 0, with_query = 0;
#pragma unroll
        for (int f = 0; f < kFloat4s; f++) {
            if (i > j) key[f] = key[f] * chunk.decay[i][first + f];
            with_key = dot(key[f], chunk.k[i][first + f], with_key);
            with_query = dot(key[f], chunk.q[i][first + f], with_query);
        }
        const float overlap = sum_both<kWarpSize>(with_key, with_query);
        if (threadIdx.x % (kWarpSize / 2) == 0)
            (threadIdx.x % kWarpSize ? chunk.query_overlap : chunk.key_overlap)[i][j] = overlap;
    }
    __syncthreads();
#pragma unroll
    for (int f = 0; f < kFloat4s && j < count; f++) {
        const int at = first + f;
        chunk.k[j][at] = chunk.k[j][at] * so_far[f];
        chunk.q[j][at] = chunk.q[j][at] * so_far[f];
        chunk.decay[j][at] = key[f];
        if (j + 1 == count) chunk.whole_decay[at] = so_far[f];
    }
}

// What the state gives for each row's key is taken off its v, and what it gives for its query is kept.
template <int D>
DEVICE void recall(const State<D>& state, Chunk<D>& chunk, int count) {
    constexpr int kFloat4s = State<D>::kFloat4s, kCols = State<D>::kCols;
    const int part = threadIdx.x % kParts;
#pragma unroll 2
    for (int i = 0; i < count; i++) {
        float of_key[kCols] = {}, of_query[kCols] = {};
#pragma unroll
        for (int f = 0; f < kFloat4s; f++) {
            const Float4 k = chunk.k[i][f * kParts + part], q = chunk.q[i][f * kParts + part];
#pragma unroll
            for (int c = 0; c < kCols; c++) {
                of_key[c] = dot(state.s[c][f], k, of_key[c]);
                of_query[c] = dot(state.s[c][f], q, of_query[c]);
            }
        }
#pragma unroll
        for (int c = 0; c < kCols; c++) {
            const int col = threadIdx.x / kParts * kCols + c;
            const float sum = sum_both<kParts>(of_key[c], of_query[c]);
            if (part == 0) chunk.v[i][col] -= sum;
            if (part == kParts / 2) chunk.recalled[i][col] = sum;
        }
    }
}

// A thread for each column turns v into u, and writes y.
template <int D>
DEVICE void solve(Chunk<D>& chunk, int count, const Tensor& y) {
    const int col = threadIdx.x;
    if (col >= y.cols) return;
    float u[Chunk<D>::kRows];
#pragma unroll
    for (int i = 0; i < Chunk<D>::kRows; i++) {
        if (i >= count) return;
        float left = chunk.v[i][col], out = chunk.recalled[i][col];
#pragma unroll
        for (int j = 0; j < i; j++) {
            left = fmaf(-chunk.key_overlap[i][j], u[j], left);
            out = fmaf(chunk.query_overlap[i][j], u[j], out);
        }
        chunk.v[i][col] = u[i] = chunk.beta[i] * left;
        row_of(y, i)[col] = fmaf(chunk.query_overlap[i][i], u[i], out);
    }
}

template <int D>
DEVICE void advance_chunk(State<D>& state, Chunk<D>& chunk, int count, const Tensor& y) {
    constexpr int kFloat4s = State<D>::kFloat4s, kCols = State<D>::kCols;
    find_overlaps(chunk, count);
    __syncthreads();
    recall(state, chunk, count);
    __syncthreads();
    solve(chunk, count, y);
    __syncthreads();
    const int part = threadIdx.x % kParts, first_col = threadIdx.x / kParts * kCols;
#pragma unroll
    for (int i = 0; i < kFloat4s * kCols; i++)
        state.s[i % kCols][i / kCols] =
            state.s[i % kCols][i / kCols] * chunk.whole_decay[i / kCols * kParts + part];
#pragma unroll 2
    for (int j = 0; j < count; j++)
#pragma unroll
        for (int i = 0; i < kFloat4s * kCols; i++) {
            Float4& s = state.s[i % kCols][i / kCols];
            s = multiply_add(chunk.decay[j][i / kCols * kParts + part], chunk.v[j][first_col + i % kCols], s);
        }
}

template <int D>
static __global__ __launch_bounds__(kDeltaThreads) void recur(const IN_PLACE DeltaRule a) {
    __shared__ Chunk<D> chunk;
    const DependentLaunch dependency(a.order);
    const Span span = a.spans[blockIdx.y];
    const Recurrent& r = a.op.state;
    const int head = blockIdx.x, dim = int(r.dim), rows = int(span.rows);
    float* const stored = reinterpret_cast<float*>(span.fixed + r.offset_bytes) + head * dim * dim;
    const auto logged = [&](int64_t position) {
        return reinterpret_cast<float*>(span.fixed + r.log_offset_bytes) +
               (head * r.log_rows + position % r.log_rows) * 3 * dim;
    };
    for (int at = threadIdx.x * 32; at < dim * dim; at += kDeltaThreads * 32) prefetch(stored + at);
    dependency.await();
    State<D> state = {};
    const auto store = [&] {
        state.visit(dim, [&](float s, int key, int col) { stored[key * dim + col] = s; });
    };
    if (span.committed > 0)
        state.visit(dim, [&](float& s, int key, int col) { s = stored[key * dim + col]; });
    for (int64_t position = span.committed; position < span.position; position++) {
        const float* log = logged(position);
        state.visit(dim, [&](float& s, int key, int col) {
            s = fmaf(log[dim + key], log[2 * dim + col], s * log[key]);
        });
    }
    if (span.speculative && span.committed < span.position) store();
    for (int first = 0; first < rows; first += Chunk<D>::kRows) {
        const int count = min(Chunk<D>::kRows, rows - first), row = int(span.first_row) + first;
        __syncthreads();
        if (const int i = threadIdx.x / kWarpSize; i < count) prepare_row(chunk, i, a.op, row + i, head);
        __syncthreads();
        const Tensor y = {row_of(a.op.y, row) + head * dim, count, dim, a.op.y.stride};
        if (rows > kShortSpanRows) advance_chunk(state, chunk, count, y);
        for (int i = 0; i < count && rows <= kShortSpanRows; i++)
            advance(state, chunk, i, dim, row_of(y, i),
                    span.speculative ? logged(span.position + first + i) : nullptr);
    }
    if (!span.speculative) store();
}

Launch delta_rule(const DeltaRule& a, int64_t spans) {
    return launch_of(a.op.state.dim <= 128 ? recur<128> : recur<kMaxRecurrentDim>,
                     {blocks_of(a.op.state.heads, spans), kDeltaThreads}, a);
}

}  // namespace spillway
