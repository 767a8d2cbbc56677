// The row ops that need nothing but their own row.
#pragma once

#include "backend/gpu/kernels/block_tile.h"
#include "backend/gpu/kernels/float4.h"

namespace spillway {

template <class H>
DEVICE void run(const EmbedOp& op, const H& here) {
    const Weight w = weight_rows(op.table, here.about.token, 1);
    float* const y = row_of(op.y, here.row);
    if (w.format == Format::bf16)  // the usual case, without a branch between the loads
        in_batches<8>(
            threadIdx.x, int(w.cols), blockDim.x,
            [&](int col) { return uint(reinterpret_cast<const uint16_t*>(w.codes)[col]); },
            [&](int col, uint bits) { y[col] = op.scale * bf16(bits); });
    else
        in_batches<1>(
            threadIdx.x, int(w.cols), blockDim.x, [&](int col) { return weight_at(w, 0, col); },
            [&](int col, float v) { y[col] = op.scale * v; });
}

template <class H>
DEVICE void run(const PickOutputsOp& op, const H& here) {
    fill(here(op.y), here.floats(row_of(op.x, here.about.output_row), op.x.cols));
}

template <class H>
DEVICE void run(const ScaleOp& op, const H& here) {
    const auto x = here(op.x), y = here(op.y);
    const float scale = op.scale;
    if (op.add)
        fill(y, [&](int at) { return y(at) + x(at) * scale; });
    else
        fill(y, [&](int at) { return x(at) * scale; });
}

template <class H>
DEVICE void run(const WordsOp& op, const H&) {
    ROLLED for (int i = threadIdx.x; i < op.words; i += blockDim.x) op.to[i] = op.from[i];
}

template <class H>
DEVICE void run(const GateOp& op, const H& here) {
    const auto gate = here(op.gate), y = here(op.y);
    struct Both {
        Float4 y, gate;
    };
    in_batches(
        4 * threadIdx.x, y.count, 4 * blockDim.x,
        [&](int at) {
            return Both{y(at), gate(at)};
        },
        [&](int at, const Both& b) {
            y.set(at, each([&](int i) { return b.y.v[i] * sigmoid(b.gate.v[i]); }));
        });
}

// Only for few tokens, whose staged pairs lie one after another.
DEVICE void store_staged(const StagedResults& to, int token, int col, const Float4& values) {
    if (!to.rows.data) return;
    const Float4 grown = values * staged_growth(to.staging);
    const uint pairs[] = {bf16_pair(grown.v[0], grown.v[1]), bf16_pair(grown.v[2], grown.v[3])};
    auto* first = reinterpret_cast<uint16_t*>(to.rows.data + token * to.rows.stride_bytes) +
                  (to.staging.nibbles ? col / 8 * 8 + col / 4 % 2 : col);
    is_global(first);
    if (to.staging.nibbles) {
        first[0] = uint16_t(pairs[0]);
        first[2] = uint16_t(pairs[0] >> 16);
        first[4] = uint16_t(pairs[1]);
        first[6] = uint16_t(pairs[1] >> 16);
    } else
        *reinterpret_cast<uint2*>(first) = {pairs[0], pairs[1]};
}

template <class H>
DEVICE void run(const StagingNormOp& both, const H& here) {
    const RmsNormOp& op = both.norm;
    const int width = int(op.width);
    const ThreadGroup group = width == op.x.cols && width > kPartCols ? whole_block() : own_warp();
    const int groups = group.size == kWarpSize ? blockDim.x / kWarpSize : 1;
    const auto gain = here(op.gain), xs = here(op.x), ys = here(op.y);
    for (int col = groups > 1 ? threadIdx.x / kWarpSize * width : 0; col < xs.count; col += groups * width) {
        const auto x = here.floats(xs.data + col, width), y = here.floats(ys.data + col, width);
        struct Both {
            Float4 x, gain;
        };
        const auto load = [&](int at) { return Both{x(at), gain.count ? gain(at) : Float4{{1, 1, 1, 1}}}; };
        const Both first = load(min(4 * group.index, (width - 1) / 4 * 4));  // on its way during the sum
        const float scale = inverse_rms(sum_of_squares(x, group), width, op.eps);
        const auto store = [&](int at, const Both& v) {
            const Float4 normed = v.gain * (v.x * scale);
            y.set(at, normed);
            store_staged(both.staged, here.row, here.first_col() + col + at, normed);
        };
        if (4 * group.index < width) store(4 * group.index, first);
        in_batches<3>(4 * (group.index + group.size), width, 4 * group.size, load, store);
    }
}

template <class H>
DEVICE void run(const LayerNormOp& op, const H& here) {
    const float* x = row_of(op.x, here.row);
    const int cols = int(op.x.cols);
    float sum = 0, squares = 0;
    ROLLED for (int col = threadIdx.x; col < cols; col += blockDim.x) sum += x[col];
    const float mean = block_sum(sum) / float(cols);
    ROLLED for (int col = threadIdx.x; col < cols; col += blockDim.x) {
        squares += (x[col] - mean) * (x[col] - mean);
    }
    const float scale = inverse_rms(block_sum(squares), cols, op.eps);
    ROLLED for (int col = threadIdx.x; col < cols; col += blockDim.x) {
        row_of(op.y, here.row)[col] = op.gain.data()[col] * ((x[col] - mean) * scale) + op.bias.data()[col];
    }
}

template <class H>
DEVICE void run(const CopyHeadTailsOp& op, const H& here) {
    const int width = int(op.width), heads = int(op.heads), x_cols = int(op.x.cols) / heads,
              y_cols = int(op.y.cols) / heads;
    const float* x = row_of(op.x, here.row) + x_cols - width;
    float* y = row_of(op.y, here.row) + y_cols - width;
    in_batches<1>(
        threadIdx.x, heads * width, blockDim.x, [&](int i) { return x[i / width * x_cols + i % width]; },
        [&](int i, float value) { y[i / width * y_cols + i % width] = value; });
}

// Every head of x; a negative position turns backwards. It uses kMaxKeyWidth floats of `turns`.
DEVICE void rotate(float* x, int cols, const Rotation& rotation, int position, float* turns) {
    const int n = int(rotation.frequencies.size()), head_cols = int(rotation.head_cols);
    const int step = rotation.interleaved ? 2 : 1, partner = rotation.interleaved ? 1 : n;
    ROLLED for (int i = threadIdx.x; i < n; i += blockDim.x) {
        const float2 turned = cosine_and_sine(position, rotation.frequencies.data()[i]);
        turns[i] = turned.x;
        turns[n + i] = turned.y;
    }
    __syncthreads();
    struct Pair {
        float first, second;
        int col, i;
    };
    const auto load = [&](uint pair) {
        const int i = pair % n, col = pair / n * head_cols + int(rotation.first_col) + i * step;
        return Pair{x[col], x[col + partner], col, i};
    };
    in_batches<2>(threadIdx.x, cols / head_cols * n, blockDim.x, load, [&](int, const Pair& v) {
        x[v.col] = v.first * turns[v.i] - v.second * turns[n + v.i];
        x[v.col + partner] = v.second * turns[v.i] + v.first * turns[n + v.i];
    });
}

template <class H>
DEVICE void run(const RopeOp& op, const H& here) {
    rotate(here(op.x).data, here(op.x).count, op.rotation, op.backwards ? -here.position() : here.position(),
           here.scratch);
}

template <class H>
DEVICE void run(const StageOp& op, const H& here) {
    struct Eight {
        Float4 half[2];
    };
    const auto x = here(op.x);
    const Staging staging = op.staging;
    const int terms = op.terms, cols = int(op.x.cols);
    const float growth = staged_growth(staging);
    auto* y = reinterpret_cast<uint16_t*>(op.y.data + here.row * op.y.stride_bytes);
    const auto store = [&](int at, Eight values) {
        float2 rests[4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float* neighbours = values.half[j / 2].v + j % 2 * 2;
            rests[j] = staging.nibbles ? float2{values.half[0].v[j], values.half[1].v[j]}
                                       : float2{neighbours[0], neighbours[1]};
        }
#pragma unroll 1
        for (int term = terms - 1; term >= 0; term--) {
            uint pairs[4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                pairs[j] = bf16_pair(rests[j].x, rests[j].y);
                rests[j] = {rests[j].x - bf16(pairs[j]), rests[j].y - bf16(pairs[j] >> 16)};
            }
            auto* to =
                reinterpret_cast<uint*>(y + term * cols + staged_column(staging, here.first_col() + at));
            if (staging.tiled) {
                to[0] = pairs[0];
                to[4] = pairs[1];
                to[8] = pairs[2];
                to[12] = pairs[3];
            } else
                *reinterpret_cast<uint4*>(to) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    };
    in_batches<2>(
        8 * threadIdx.x, x.count, 8 * blockDim.x,
        [&](int at) {
            return Eight{{x(at) * growth, x(at + 4) * growth}};
        },
        store);
}

}  // namespace spillway
