// Gemm in float32, for every format and shape, and a few tokens at a time. A team of eight threads reads 128
// bytes of a row together. Neighbouring teams take other rows at the same columns, so that they share their
// inputs, and `splits` teams divide a row between them.
#include "backend/gpu/kernels/any_format.h"
#include "backend/gpu/kernels/block_tile.h"

KERNEL_BEGIN(float_gemv, Gemm)
CONSTANT(0, Format, kFormat);
CONSTANT(1, bool, kAligned);  // as for load_any_unit, and the inputs too
CONSTANT(2, int, kTokens);
CONSTANT(3, int, kRows);  // of a team. Gated, the second half are up's
#include "backend/gpu/kernels/decoders.h"

CONST int kTeamThreads = 8, kTeams = 32;
CONST int kBatch = !kAligned || kTokens > 4 ? 1 : kTokens > 1 ? 2 : 8 / kRows;  // of units that are in flight
LAUNCH_BOUNDS(kTeams* kTeamThreads, kTokens > 4 ? 2 : kTokens > 1 ? 3 : 4);
BLOCK_SHARED(float, partials, kTokens* kRows* kTeams);

WeightRow rows[kRows];
Floats x[kTokens];
float sums[kTokens * kRows];

// A batch of units, `step` apart. Past the end they are the last one again, and do not count.
DEVICE void multiply_batch(int first, int step, int units) {
    Unit w[kBatch * kRows];
    UNROLLED (i, kBatch * kRows)
        w[i] = load_any_unit(a.shape, rows[i % kRows], min(first + i / kRows * step, units - 1), kAligned);
    UNROLLED (b, kBatch) {
        const int unit = min(first + b * step, units - 1);
        float parts[kTokens * kRows];
        UNROLLED (i, kTokens * kRows) parts[i] = 0.0f;
        UNROLLED (j, kUnitCols / 4) {
            const int col = unit * kUnitCols + 4 * j;
            vec4 weights[kRows];
            UNROLLED (r, kRows) weights[r] = decode_floats(w[b * kRows + r], j);
            UNROLLED (t, kTokens) {
                const vec4 inputs = kAligned ? AT(Vec4s(x[t] + col), 0) : load_some(x[t], col, a.shape.cols);
                UNROLLED (r, kRows) parts[t * kRows + r] = add_dot(weights[r], inputs, parts[t * kRows + r]);
            }
        }
        UNROLLED (i, kTokens * kRows) {
            const float sum = fma(parts[i], scale_value(kFormat, w[b * kRows + i % kRows].scale), sums[i]);
            sums[i] = first + b * step < units ? sum : sums[i];
        }
    }
}

// The splits are added in their order.
DEVICE float total_of(int token, int r, int group, int groups) {
    float sum = 0.0f;
    for (int team = group; team < kTeams; team += groups)
        sum += partials[(token * kRows + r) * kTeams + team];
    return sum * float(kGrowth);
}

DEVICE void run() {
    prepare_levels();
    if (a.experts.are_fresh) await_inputs();
    const BlockTile s = locate(a);
    if (s.count == 0) return;
    const int group_bits = 5 - findMSB(a.splits), groups = 1 << group_bits;
    const int team = thread_index() / kTeamThreads, member = thread_index() % kTeamThreads;
    const int group_rows = a.gated ? kRows / 2 : kRows, group = team & (groups - 1);
    const int first = (team >> group_bits) * kTeamThreads + member, step = a.splits * kTeamThreads;
    const int units = (a.shape.cols + kUnitCols - 1) / kUnitCols;
    UNROLLED (r, kRows) {
        rows[r] = weight_row(a, s, r >= group_rows,
                             s.first_row + (r < group_rows ? r : r - group_rows) * groups + group);
        if (kStartsEarly && kAligned && kTokens == 1 && member == 0 && a.order.waits && !a.experts.are_fresh)
            for (int unit = first; unit < units; unit += step) prefetch(rows[r].codes + unit * 16);
    }
    await_inputs();
    UNROLLED (t, kTokens) x[t] = Floats(input_row(a, s, t));
    UNROLLED (i, kTokens * kRows) sums[i] = 0.0f;
    ROLLED for (int unit = first; unit < units; unit += kBatch * step) multiply_batch(unit, step, units);
    UNROLLED (i, kTokens * kRows) {
        const float sum = warp_sum(sums[i], kTeamThreads);
        if (member == 0) partials[i * kTeams + team] = sum;
    }
    barrier();

    ROLLED for (int i = thread_index(); i < s.count * a.block_rows; i += kTeams * kTeamThreads) {
        const int token = i >> findMSB(a.block_rows), row = i & (a.block_rows - 1), r = row >> group_bits;
        float y = total_of(token, r, row & (groups - 1), groups);
        if (a.gated)
            y = activate(y, total_of(token, r + group_rows, row & (groups - 1), groups), a.activation);
        store_result(a, s, token, s.first_row + row, y);
    }
}
KERNEL_END
