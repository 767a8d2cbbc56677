// The row ops that write state, or look back at earlier rows.
#pragma once

#include "backend/gpu/kernels/rowwise.h"

namespace spillway {

template <class H>
DEVICE void run(const AppendOp& op, const H& here) {
    const int width = int(op.cache.width);
    const int64_t head_bytes = kPageRows * code_bytes(op.cache.format, width);
    uint8_t* const first_head = cached_row(op.cache, here.span(), 0, here.position());
    const float* x = row_of(op.x, here.row);
    in_batches<2>(
        threadIdx.x, int(op.x.cols), blockDim.x, [&](int col) { return x[col]; },
        [&](int col, float value) {
            set_cached_value(first_head + col / width * head_bytes, op.cache.format, col % width, value);
        });
}

template <class H>
DEVICE void run(const RememberOp& op, const H& here) {
    const Ring& ring = op.recent.ring;
    if (here.span().first_row + here.span().rows - here.row <= ring.rows)
        fill(here.part(ring_row(ring, here.span(), here.position()), ring.width), here(op.recent.x));
}

template <class H>
DEVICE void run(const PreviousOp& op, const H& here) {
    if (here.position() == 0) return fill(here(op.y), [](int) { return Float4{}; });
    fill(here(op.y), here.floats(recent_row(op.recent, here.span(), here.position() - 1), op.y.cols));
}

// The row that completes a block pools it, with a softmax that is brought up to date position by position.
template <class H>
DEVICE void run(const CompressOp& op, const H& here) {
    const int ratio = int(op.cache.ratio), width = int(op.cache.width), cols = int(op.values.x.cols);
    const int end = here.position() + 1, start = end - ratio;
    if (end % ratio != 0) return;
    float* const pooled = here.scratch + kMaxKeyWidth;
    struct Source {
        const float *gates, *bias, *values;
    };
    auto* const sources = reinterpret_cast<Source*>(pooled + kMaxKeyWidth);
    const int first = cols > width && start > 0 ? start - ratio : start;
    if (const int position = first + threadIdx.x; position < end) {
        const int col = position < start ? 0 : cols - width;
        sources[threadIdx.x] = {recent_row(op.gates, here.span(), position) + col,
                                op.position_bias.data() + position % ratio * cols + col,
                                recent_row(op.values, here.span(), position) + col};
    }
    __syncthreads();
    float squares = 0;
    ROLLED for (int c = threadIdx.x; c < width; c += blockDim.x) {
        const auto load = [&](int i) {
            return float2{sources[i].gates[c] + sources[i].bias[c], sources[i].values[c]};
        };
        float top = -INFINITY, total = 0, sum = 0;
        in_batches<8>(0, end - first, 1, load, [&](int, float2 v) {
            const float higher = fmaxf(top, v.x), keep = expf(top - higher), share = expf(v.x - higher);
            total = total * keep + share;
            sum = sum * keep + share * v.y;
            top = higher;
        });
        pooled[c] = __fdividef(sum, total);
        squares += pooled[c] * pooled[c];
    }
    const float scale = inverse_rms(block_sum(squares), width, op.eps);
    ROLLED for (int c = threadIdx.x; c < width; c += blockDim.x) {
        pooled[c] = op.gain.data()[c] * (pooled[c] * scale);
    }
    rotate(pooled, width, op.rotation, start, here.scratch);
    __syncthreads();
    uint8_t* const to = cached_row(op.cache, here.span(), 0, start / ratio);
    ROLLED for (int c = threadIdx.x; c < width; c += blockDim.x)
        set_cached_value(to, op.cache.format, c, pooled[c]);
}

template <class H>
DEVICE void run(const ShortConvOp& op, const H& here) {
    const int cols = int(op.y.cols), n = int(op.taps.size()) / cols, first = here.position() - n + 1;
    auto* const inputs = reinterpret_cast<const float**>(here.scratch);
    if (threadIdx.x < n)
        inputs[threadIdx.x] = recent_row(op.input, here.span(), max(first + int(threadIdx.x), 0));
    __syncthreads();
    const auto taps = here(op.taps);
    const auto silu = [](const Float4& x) { return each([&](int i) { return x.v[i] * sigmoid(x.v[i]); }); };
    if (n == 4 && first >= 0) {  // a channel's taps are one load
        fill<1>(here(op.y), [&](int at) {
            const Float4 x[] = {here.part(inputs[0], cols)(at), here.part(inputs[1], cols)(at),
                                here.part(inputs[2], cols)(at), here.part(inputs[3], cols)(at)};
            return silu(each([&](int i) {
                return dot(taps(4 * (here.first_col() + at + i)),
                           {{x[0].v[i], x[1].v[i], x[2].v[i], x[3].v[i]}}, 0);
            }));
        });
        return;
    }
    fill<1>(here(op.y), [&](int at) {
        Float4 sum = {};
        ROLLED for (int j = max(0, -first); j < n; j++) {
            const Float4 x = here.part(inputs[j], cols)(at);
            sum = each([&](int i) {
                return fmaf(taps.data[min(here.first_col() + at + i, cols - 1) * n + j], x.v[i], sum.v[i]);
            });
        }
        return silu(sum);
    });
}

}  // namespace spillway
