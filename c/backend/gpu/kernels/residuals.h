// Residual streams that are more than a sum: attention over depth, and hyper-connections.
#pragma once

#include "backend/gpu/kernels/float4.h"
#include "backend/gpu/kernels/rows.h"

namespace spillway {

// y = sum over j of share(j) * source(j)
template <class Row, class Source, class BlockTile>
DEVICE void weighted_sum(const Row& y, int count, const Source& source, const BlockTile& share) {
    fill<1>(y, [&](int at) {
        Float4 sum = {};
        in_batches(
            0, count, 1, [&](int j) { return source(j)(at); },
            [&](int j, const Float4& v) { sum = multiply_add(v, share(j), sum); });
        return sum;
    });
}

template <class H>
DEVICE void run(const MixResidualsOp& op, const H& here) {
    const int width = int(op.x.cols), count = int(op.bank.cols) / width + 1;
    const auto source = [&](int b) {
        return here.floats(b + 1 < count ? row_of(op.bank, here.row) + b * width : row_of(op.x, here.row),
                           width);
    };
    const auto gain = here(op.gain), query = here(op.query);
    float* const scores = here.scratch;
    ROLLED for (int b = 0; b < count; b++) {
        struct Both {
            Float4 value, weight;
        };
        float squares = 0, score = 0;
        in_batches(
            4 * threadIdx.x, width, 4 * blockDim.x,
            [&](int at) {
                return Both{source(b)(at), gain(at) * query(at)};
            },
            [&](int, const Both& v) {
                squares = dot(v.value, v.value, squares);
                score = dot(v.value, v.weight, score);
            });
        score = block_sum(score) * inverse_rms(block_sum(squares), width, op.eps);
        if (threadIdx.x == 0) scores[b] = score;
    }
    __syncthreads();
    float top = -INFINITY, total = 0;
    ROLLED for (int b = 0; b < count; b++) top = fmaxf(top, scores[b]);
    ROLLED for (int b = 0; b < count; b++) total += expf(scores[b] - top);
    weighted_sum(here(op.y), count, source, [&](int b) { return __fdividef(expf(scores[b] - top), total); });
}

// It leaves C as logits, for BalanceOp.
template <class H>
DEVICE void run(const ReadStreamsOp& op, const H& here) {
    const int width = int(op.y.cols), m = int(op.streams.cols) / width,
              i = min(int(threadIdx.x), int(op.mix.cols) - 1);
    float* const mix = row_of(op.mix, here.row);
    const float raw = mix[i] * op.scale.data()[min(i / m, 2)], base = op.base.data()[i];
    const float logit = raw * inverse_rms(sum_of_squares<8>(here(op.streams)), m * width, op.norm_eps) + base;
    if (threadIdx.x < op.mix.cols)
        mix[i] = here.scratch[i] = i < m ? sigmoid(logit) + op.eps : i < 2 * m ? 2 * sigmoid(logit) : logit;
    __syncthreads();
    weighted_sum(
        here(op.y), m, [&](int j) { return here.floats(row_of(op.streams, here.row) + j * width, width); },
        [&](int j) { return here.scratch[j]; });
}

// One warp, of which lane j holds row j of C. M is a power of two, and at least m.
template <int M>
DEVICE void balance(const BalanceOp& op, int row) {
    const int j = threadIdx.x, m = op.streams;
    const float eps = op.eps;
    float* const mix = row_of(op.mix, row);
    float c[M], top = -INFINITY, total = 0;
#pragma unroll
    for (int k = 0; k < M; k++) top = fmaxf(top, c[k] = j < m && k < m ? mix[(2 + j) * m + k] : -INFINITY);

#pragma unroll
    for (int k = 0; k < M; k++) total += c[k] = expf(c[k] - top);
#pragma unroll
    for (int k = 0; k < M; k++) c[k] = j < m && k < m ? __fdividef(c[k], total) + eps : 0;
    // What pads the matrix stays zero, even if eps is.
    const auto inverse = [&](float sum) { return __fdividef(1, fmaxf(sum + eps, 1e-37f)); };
#pragma unroll 1
    for (int round = 0, rounds = op.rounds; round < rounds; round++) {
        total = 0;
#pragma unroll
        for (int k = 0; k < M; k++) total += c[k];
        const float scale = round > 0 ? inverse(total) : 1;
#pragma unroll
        for (int k = 0; k < M; k++) {
            c[k] *= scale;
            c[k] *= inverse(warp_sum(c[k], M));
        }
    }
#pragma unroll
    for (int k = 0; k < M; k++)
        if (j < m && k < m) mix[(2 + j) * m + k] = c[k];
}

template <class H>
DEVICE void run(const BalanceOp& op, const H& here) {
    if (threadIdx.x < kWarpSize)
        op.streams <= 4 ? balance<4>(op, here.row) : balance<kMaxStreams>(op, here.row);
}

// A thread holds all the streams' values at its columns, since they are rewritten in place.
template <int M, class H>
DEVICE void write_streams(const WriteStreamsOp& op, const H& here, int m) {
    [[maybe_unused]] constexpr int kUnrolled = M <= 4 ? M : 1;
    const auto x = here(op.x);
    const auto stream = [&](int j) {
        return here.part(row_of(op.streams, here.row) + min(j, m - 1) * int(op.x.cols), x.count);
    };
    const float *post = row_of(op.mix, here.row) + m, *c = post + m;
    struct Column {
        Float4 x, streams[M];
    };
    const auto load = [&](int at) {
        Column v;
        v.x = x(at);
#pragma unroll kUnrolled
        for (int j = 0; j < M; j++) v.streams[j] = stream(j)(at);
        return v;
    };
    Column v = load(min(4 * int(threadIdx.x), (x.count - 1) / 4 * 4));  // on its way with the mix
    ROLLED for (int i = threadIdx.x; i < m + m * m; i += blockDim.x) here.scratch[i] = post[i];
    post = here.scratch;
    c = post + m;
    __syncthreads();
    ROLLED for (int at = 4 * threadIdx.x; at < x.count; at += 4 * blockDim.x) {
        if (at > 4 * threadIdx.x) v = load(at);
#pragma unroll 1
        for (int k = 0; k < m; k++) {
            Float4 sum = v.x * post[k];
#pragma unroll kUnrolled
            for (int j = 0; j < M; j++)
                if (j < m) sum = multiply_add(v.streams[j], c[j * m + k], sum);
            stream(k).set(at, sum);
        }
    }
}

template <class H>
DEVICE void run(const WriteStreamsOp& op, const H& here) {
    const int m = int(op.streams.cols) / int(op.x.cols);
    m <= 4 ? write_streams<4>(op, here, m) : write_streams<kMaxStreams>(op, here, m);
}

}  // namespace spillway
