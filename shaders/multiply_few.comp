#version 460
#extension GL_GOOGLE_include_directive : require
// A few tokens stream the weights through registers: bound by reading them. A team of threads walks four
// rows together, each thread taking every 16th unit. A token's sums do not depend on the rest of its tile.
#include "multiply.glsl"

layout(constant_id = 2) const uint kTokens = 1u;  // or kFewTokens
layout(local_size_x = kThreads) in;

const uint kTeam = 16u, kTeamRows = kFewRows * kTeam / kThreads;

shared float partial_sums[kTokens * kFewRows][kTeam + 1u];

void main() {
    fill_q4_pairs(kThreads);
    const Tile tile = Tiles(a.tiles).at[gl_WorkGroupID.y];
    const uint thread = gl_LocalInvocationIndex, member = thread % kTeam;
    const uint first_row = gl_WorkGroupID.x * kFewRows, team_row = thread / kTeam * kTeamRows;
    Row rows[kTeamRows];
    uint64_t tokens[kFewTokens];
    float sums[kFewTokens][kTeamRows];
    UNROLLED(r, kTeamRows) rows[r] = weight_row(tile, first_row + team_row + r);
    UNROLLED(t, kTokens) {
        tokens[t] = input_row(tile, t);
        UNROLLED(r, kTeamRows) sums[t][r] = 0.0;
    }

    for (uint unit = member; unit < row_units(); unit += kTeam) {
        Unit units[kTeamRows];
        UNROLLED(r, kTeamRows) units[r] = load_unit(rows[r], unit);
        UNROLLED(run, kUnitRuns) {
            Run w[kTeamRows];
            UNROLLED(r, kTeamRows) w[r] = decode(units[r], run);
            UNROLLED(t, kTokens) {
                const Run x = load_input(tokens[t], unit * kUnitRuns + run);
                UNROLLED(r, kTeamRows) sums[t][r] = accumulate(sums[t][r], w[r], x);
            }
        }
    }

    UNROLLED(t, kTokens) UNROLLED(r, kTeamRows) partial_sums[t * kFewRows + team_row + r][member] = sums[t][r];
    barrier();
    const uint token = thread / kFewRows, row = first_row + thread % kFewRows;
    if (token >= tile.count || row >= a.rows) return;
    precise float sum = 0.0;
    UNROLLED(i, kTeam) sum += partial_sums[thread][i];
    OutFloats(locate_row(a.pages, a.y, tile.first + token)).at[row] = finished(sum);
}
