// Gemm of a quant for a few tokens, in the CPU's arithmetic: Terms::quant_groups, or without kIsInt8,
// Terms::float_groups. `splits` threads share a row, and take its groups in turn.
#include "backend/gpu/kernels/quants.h"
#include "backend/gpu/kernels/wide_exchange.h"

KERNEL_BEGIN(quant_gemv, Gemm)
CONSTANT(0, int, kFormat);  // or 0: that of each matrix
CONSTANT(1, bool, kIsInt8);
CONSTANT(2, int, kTokens);

CONST int kBlockRows = kGroupCols, kTurnsAhead = 2;
LAUNCH_BOUNDS(kBlockRows* kQuantSplits, kTokens > 1 ? 1 : 2);
BLOCK_SHARED(float, results, kTokens* kBlockRows);
#include "backend/gpu/kernels/gated_results.h"

Address x[kTokens];
int steps_offset;  // from x, whose steps follow the values of all heads
float sums[kTokens];

DEVICE void add_integers(QuantGroup g, QuantTraits traits, int group) {
    UNROLLED (t, kTokens) {
        int totals[2] = {0, 0}, input_sums[2] = {0, 0};
        UNROLLED (part, 2) {
            const uvec4 inputs = AT(Uvec4s(x[t]), 2 * group + part);
            UNROLLED (i, 4) totals[part] = dot_int8(g.codes[4 * part + i], inputs[i], totals[part]);
            if (traits.has_minimums)
                UNROLLED (i, 4) input_sums[part] = dot_int8(kEachByte, inputs[i], input_sums[part]);
        }
        const bool is_whole = traits.scales == 1;
        float term = float(totals[0] + (is_whole ? totals[1] : 0)) * g.scales[0];
        if (traits.has_minimums)
            term = fused(-g.minimums[0], float(input_sums[0] + (is_whole ? input_sums[1] : 0)), term);
        if (!is_whole) term = fused(float(totals[1]), g.scales[1], term);
        if (!is_whole && traits.has_minimums) term = fused(-g.minimums[1], float(input_sums[1]), term);
        sums[t] = fused(term, AT(Floats(x[t] + steps_offset), group), sums[t]);
    }
}

DEVICE vec4 load_floats(Floats from) {
    if (uint64_t(from) % 16ul == 0ul) return AT(Vec4s(from), 0);
    return load_some(from, 0, 4);
}

DEVICE void add_floats(QuantGroup g, int bias, int group) {
    UNROLLED (i, 8) {
        const vec4 weights = QUANT_VALUES(g, i, bias);
        UNROLLED (t, kTokens) {
            Floats from = Floats(x[t]) + (group * kGroupCols + 4 * i);
            const vec4 inputs = load_floats(from);
            UNROLLED (j, 4) sums[t] = fused(weights[j], inputs[j], sums[t]);
        }
    }
}

DEVICE int format_of(int matrix) { return kFormat > 0 ? kFormat : int(shape_of(a, matrix > 0).format); }

// A thread prefetches a group a few turns before it needs it. Prefetching the whole row at the start would
// stall it until most had arrived, and the memory would then idle while it computes.
DEVICE void prefetch_group(QuantRow row, int format, int group) {
    if (!kStartsEarly || group >= a.shape.cols / kGroupCols) return;
    const QuantTraits traits = quant_traits(format);
    const int eight_groups_bytes = traits.block_bytes * (traits.block_cols == kGroupCols ? 8 : 1);
    prefetch(row.planes.codes + (group * eight_groups_bytes >> 3));
    if (format == kNvfp4Number) prefetch(row.planes.scales + 2 * group);
}

DEVICE void multiply_row(QuantRow row, int format, int lane) {
    const QuantTraits traits = quant_traits(format);
    UNROLLED (t, kTokens) sums[t] = 0.0f;
    ROLLED for (int group = lane; group < a.shape.cols / kGroupCols; group += a.splits) {
        prefetch_group(row, format, group + kTurnsAhead * a.splits);
        const QuantGroup g = decode_group(format, row, group, kIsInt8);
        if (kIsInt8)
            add_integers(g, traits, group);
        else
            add_floats(g, traits.bias, group);
    }
    ROLLED for (int mask = a.splits / 2; mask > 0; mask /= 2) UNROLLED (t, kTokens) sums[t] +=
        exchange_in_block(sums[t], mask);
}

DEVICE void run() {
    if (a.experts.are_fresh) await_inputs();
    const BlockTile s = locate(a);
    if (s.count == 0) return;
    const int row = thread_index() >> findMSB(a.splits), lane = thread_index() & (a.splits - 1);
    const int matrices = a.gated ? 2 : 1;
    ROLLED for (int m = 0; kStartsEarly && m < matrices; m++) {
        QuantRow own = quant_row(a, format_of(m), s, m > 0, s.first_row + row);
        UNROLLED (turn, kTurnsAhead) prefetch_group(own, format_of(m), lane + turn * a.splits);
    }
    steps_offset = (a.heads - block_z()) * a.shape.cols + block_z() * (a.shape.cols / kGroupCols) * 4;
    await_inputs();
    UNROLLED (t, kTokens) x[t] = input_row(a, s, t);
    const bool stages_groups = a.gated && IS_SET(a.staged.rows.data);
    ROLLED for (int m = 0; m < matrices; m++) {
        multiply_row(quant_row(a, format_of(m), s, m > 0, s.first_row + row), format_of(m), lane);
        UNROLLED (t, kTokens) {
            if (lane != (t & (a.splits - 1))) continue;
            const int at = t * kBlockRows + row;
            const float y = m > 0 ? activate(results[at], sums[t], a.activation) : sums[t];
            results[at] = y;
            if (m + 1 == matrices && !stages_groups) store_result(a, s, t, s.first_row + row, y);
        }
    }
    if (stages_groups) stage_results(s);
}
KERNEL_END
