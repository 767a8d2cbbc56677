// Choosing a row's experts, and adding up what they give.
#pragma once

#include "backend/gpu/kernels/float4.h"
#include "backend/gpu/kernels/rows.h"

namespace spillway {

// How many of the values come before values[i]: the higher, and the lower index on a tie. It stops counting
// at `enough`. The values are padded to whole runs of four with -inf.
DEVICE int rank_of(const float* values, int count, int i, int enough) {
    const float mine = values[i];
    int rank = 0;
#pragma unroll 4
    for (int at = 0; at < count; at += 4) {
        const Float4 others = *reinterpret_cast<const Float4*>(values + at);
#pragma unroll
        for (int j = 0; j < 4; j++) rank += others.v[j] > mine || (others.v[j] == mine && at + j < i);
        if (at % 16 == 12 && rank >= enough) break;
    }
    return rank;
}

DEVICE void drop_groups(float* biased, int experts, const Routing& routing, float* merits) {
    const int groups = int(routing.groups), size = experts / groups;
    ROLLED for (int g = threadIdx.x; g < round_up(groups, 4); g += blockDim.x) {
        float best = -INFINITY, second = -INFINITY;
        ROLLED for (int e = g * size; e < (g + 1) * size && g < groups; e++) {
            second = fmaxf(second, fminf(best, biased[e]));
            best = fmaxf(best, biased[e]);
        }
        merits[g] = best + second;
    }
    __syncthreads();
    ROLLED for (int e = threadIdx.x; e < experts; e += blockDim.x) {
        if (rank_of(merits, groups, e / size, groups) >= routing.kept_groups) biased[e] = -INFINITY;
    }
    __syncthreads();
}

template <class H>
DEVICE void run(const RouteOp& op, const H& here) {
    const int experts = int(op.logits.cols), top_k = int(op.routing.top_k);
    const float* logits = row_of(op.logits, here.row);
    const Scoring scoring = op.routing.scoring;
    float top = -INFINITY, total = 0;
    if (scoring == Scoring::softmax) {
        ROLLED for (int e = threadIdx.x; e < experts; e += blockDim.x) top = fmaxf(top, logits[e]);
        top = block_max(top);
        ROLLED for (int e = threadIdx.x; e < experts; e += blockDim.x) total += expf(logits[e] - top);
        total = block_sum(total);
    }
    const auto score = [&](int e) {
        const float x = logits[e];
        return scoring == Scoring::sigmoid   ? sigmoid(x)
               : scoring == Scoring::softmax ? __fdividef(expf(x - top), total)
                                             : sqrtf(softplus(x));
    };
    const auto* table =
        reinterpret_cast<const int64_t*>(op.table) + (op.table ? here.about.token * top_k : 0);
    float* const biased = here.scratch;
    bool bad = false;
    ROLLED for (int e = threadIdx.x; e < round_up(experts, 4); e += blockDim.x) {
        biased[e] = e < experts ? score(e) + (op.bias.empty() ? 0 : op.bias.data()[e]) : -INFINITY;
        bad |= e < experts && !(fabsf(logits[e]) < INFINITY && fabsf(biased[e]) < INFINITY);
        bad |= op.table && e < top_k && (table[e] < 0 || table[e] >= experts);
    }
    int32_t* const ids = op.ids + here.row * top_k;
    float* const weights = op.weights + here.row * top_k;
    if (__syncthreads_or(bad)) {
        ROLLED for (int i = threadIdx.x; i < top_k; i += blockDim.x) ids[i] = -1;
        return;
    }
    if (op.routing.groups > 1) drop_groups(biased, experts, op.routing, biased + kMaxExperts);
    float chosen = 0;
    ROLLED for (int e = threadIdx.x; e < (op.table ? top_k : experts); e += blockDim.x) {
        const int rank = op.table ? e : rank_of(biased, experts, e, top_k), id = op.table ? int(table[e]) : e;
        if (rank < top_k) {
            ids[rank] = id;
            chosen += weights[rank] = score(id);
        }
    }
    chosen = block_sum(chosen) + 1e-20f;
    ROLLED for (int i = threadIdx.x; i < top_k; i += blockDim.x) {
        weights[i] = weights[i] / (op.routing.normalize ? chosen : 1) * op.routing.scale;
    }
}

// A pair that is left out reads some other output, and is passed over.
template <class H>
DEVICE void run(const SumOp& op, const H& here) {
    const auto y = here(op.y), outputs = here.part(op.outputs.data, op.y.cols);
    const int first = here.row * op.top_k, top_k = op.top_k;
    const auto stride = uint(op.outputs.stride);
    const int32_t* const numbers = op.number_of;
    const auto number_of = [&](int rank) {
        const int number = numbers ? numbers[first + rank] : first + rank;
        return number < op.end_number ? number - op.first_number : -1;
    };
    bool changes = op.start != op.y.data;
    ROLLED for (int rank = 0; rank < top_k && !changes; rank++) changes = number_of(rank) >= 0;
    if (!changes) return;
    const int32_t first_id = op.ids ? op.ids[first] : 0;
    const float* const weights = op.weights + first;
    struct Term {
        Float4 output;
        float weight;
    };
    fill<1>(y, [&](int at) {
        Float4 sum =
            op.start ? here.part(op.start + size_t(here.row) * op.start_stride, op.y.cols)(at) : Float4{};
        const auto load = [&](int rank) {
            return Term{here.floats(outputs.data + size_t(max(number_of(rank), 0)) * stride, y.count)(at),
                        weights[rank]};
        };
        in_batches<6>(0, top_k, 1, load, [&](int rank, const Term& term) {
            if (number_of(rank) >= 0 && first_id >= 0) sum = multiply_add(term.output, term.weight, sum);
        });
        return sum;
    });
    if (first_id < 0 && threadIdx.x == 0 && *op.damaged_layer < 0) *op.damaged_layer = op.layer;
}

}  // namespace spillway
