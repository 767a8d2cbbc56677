#version 460
#extension GL_GOOGLE_include_directive : require
// Many tokens share a panel of decoded weights in shared memory: bound by arithmetic. A thread keeps the sums
// of 8 rows by 4 tokens in registers, and loads its part of the next panel while it multiplies this one.
#include "multiply.glsl"

const uint kManyThreads = 2u * kManyRows, kPanelRuns = 4u, kThreadRows = 8u, kThreadTokens = 4u;
const uint kRowThreads = kManyRows / kThreadRows;
const uint kThreadUnits = kUnitRuns == 1u ? 2u : 1u;  // that hold a thread's two runs of a panel

layout(local_size_x = kManyThreads) in;

// The weights' rows, then the tokens. The padding spreads the stores over the banks.
const uint kLines = kManyRows + kManyTokens + 2u;
shared uvec4 panel_low[kPanelRuns][kLines], panel_high[kPanelRuns][kLines];

#ifdef INTEGERS
shared float panel_scales[kPanelRuns][kLines];
#endif

void put(uint run, uint line, Run value) {
    panel_low[run][line] = value.low;
    panel_high[run][line] = value.high;
#ifdef INTEGERS
    panel_scales[run][line] = value.scale;
#endif
}

Run get(uint run, uint line) {
    Run value = Run(panel_low[run][line], panel_high[run][line], 1.0);
#ifdef INTEGERS
    value.scale = panel_scales[run][line];
#endif
    return value;
}

// A thread brings two runs of one row, and one run of one token.
struct Share {
    Unit units[2];
    Run x;
};

Share load_share(Row row, uint64_t token, uint first_run) {
    const uint thread = gl_LocalInvocationIndex;
    Share share;
    UNROLLED(i, kThreadUnits) {
        const uint unit = (first_run + thread % 2u * 2u) / kUnitRuns + i;
        share.units[i] = Unit(uvec4(0u), uvec4(0u), 0.0);
        if (unit < row_units()) share.units[i] = load_unit(row, unit);
    }
    share.x = load_input(token, first_run + thread % kPanelRuns);
    return share;
}

void put_share(Share share) {
    const uint thread = gl_LocalInvocationIndex;
    UNROLLED(i, 2u) {
        const uint run = thread % 2u * 2u + i;
        put(run, thread / 2u, decode(share.units[i % kThreadUnits], kUnitRuns == 4u ? run : i));
    }
    put(thread % kPanelRuns, kManyRows + thread / kPanelRuns, share.x);
}

void main() {
    fill_q4_pairs(kManyThreads);
    const Tile tile = Tiles(a.tiles).at[gl_WorkGroupID.y];
    const uint thread = gl_LocalInvocationIndex, first_row = gl_WorkGroupID.x * kManyRows;
    const Row loaded_row = weight_row(tile, first_row + thread / 2u);
    const uint64_t loaded_token = input_row(tile, thread / kPanelRuns);

    // Neighbours read the same line of the panel, and the threads that a short tile leaves idle lie together.
    const uint own_row = thread / 2u % kRowThreads;
    const uint own_token = (thread / (2u * kRowThreads) * 2u + thread % 2u) * kThreadTokens;
    float sums[kThreadTokens][kThreadRows];
    UNROLLED(t, kThreadTokens) UNROLLED(r, kThreadRows) sums[t][r] = 0.0;

    const uint runs = (a.cols + kRunCols - 1u) / kRunCols;
    Share share = load_share(loaded_row, loaded_token, 0u);
    for (uint next_run = kPanelRuns; next_run < runs + kPanelRuns; next_run += kPanelRuns) {
        put_share(share);
        barrier();
        if (next_run < runs) share = load_share(loaded_row, loaded_token, next_run);
        [[dont_unroll]] for (uint run = 0u; run < kPanelRuns && own_token < tile.count; run++) {
            Run x[kThreadTokens];
            UNROLLED(t, kThreadTokens) x[t] = get(run, kManyRows + own_token + t);
            UNROLLED(r, kThreadRows) {
                const Run w = get(run, own_row + r * kRowThreads);
                UNROLLED(t, kThreadTokens) sums[t][r] = accumulate(sums[t][r], w, x[t]);
            }
        }
        barrier();
    }

    UNROLLED(t, kThreadTokens) {
        if (own_token + t >= tile.count) return;
        const uint64_t y = locate_row(a.pages, a.y, tile.first + own_token + t);
        UNROLLED(r, kThreadRows) {
            const uint row = first_row + own_row + r * kRowThreads;
            if (row < a.rows) OutFloats(y).at[row] = finished(sums[t][r]);
        }
    }
}
