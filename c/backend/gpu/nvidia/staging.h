// The forms kAsBf16 and kAsFp8. Tensor cores get weights in the order in which they are cheapest to unpack,
// so their inputs are staged in that order too. Four lanes share a row of weights, each loading 16 bytes:
// `lane_cols` columns. With `nibbles`, columns i and i + 4 of eight make a pair, rather than neighbours. If
// `tiled`, the lanes' pairs alternate, rather than lying lane by lane. In FP8 their runs of four columns
// alternate.
#pragma once

#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/staging.h"

namespace spillway {

// The kernels for few tokens unpack weights to values that are far too small (see codecs.h), so the inputs
// are scaled up to make up most of that. This leaves room for inputs up to 2^31, or 2^20 for q8 and q4, which
// unpack to integers.
DEVICE float staged_growth(int lane_cols) { return lane_cols > 8 ? 0x1p96f : 1; }
DEVICE float staged_growth(const Staging& s) { return s.tiled ? 1 : staged_growth(s.lane_cols); }

DEVICE int staged_column(const Staging& s, int col) {
    const int i = col & (s.lane_cols - 1), step = col & ~(4 * s.lane_cols - 1);
    const int pair = s.nibbles ? i / 8 * 4 + i % 4 : i / 2, half = s.nibbles ? i / 4 % 2 : i % 2;
    const int lane = (col & s.lane_cols ? 1 : 0) + (col & 2 * s.lane_cols ? 2 : 0);
    return step + (s.tiled ? pair * 8 + lane * 2 : lane * s.lane_cols + pair * 2) + half;
}

// The inverse of that, if `tiled`.
DEVICE int column_staged_at(const Staging& s, int at) {
    const int step = at & ~(4 * s.lane_cols - 1), pair = (at - step) / 8, half = at % 2;
    return step + at / 2 % 4 * s.lane_cols +
           (s.nibbles ? pair / 4 * 8 + pair % 4 + half * 4 : 2 * pair + half);
}

DEVICE void store_staged(const StagedResults& to, int token, int col, float value) {
    if (!to.rows.data) return;
    Halves(row_of(to.rows, token))[staged_column(to.staging, col)] =
        uint16_t(bf16_pair(value * staged_growth(to.staging), 0));
}

// Only for few tokens, whose staged pairs lie one after another.
DEVICE void store_staged(const StagedResults& to, int token, int col, vec4 values) {
    if (!to.rows.data) return;
    const vec4 grown = values * staged_growth(to.staging);
    const uint pairs[] = {bf16_pair(grown.x, grown.y), bf16_pair(grown.z, grown.w)};
    uint16_t* first = Halves(row_of(to.rows, token)) + (to.staging.nibbles ? col / 8 * 8 + col / 4 % 2 : col);
    is_global(first);
    if (!to.staging.nibbles) {
        *Uvec2s(first) = {pairs[0], pairs[1]};
        return;
    }
    UNROLLED (i, 4) first[2 * i] = uint16_t(pairs[i / 2] >> i % 2 * 16);
}

// Eight columns from `col` on.
DEVICE void stage_bf16(Address row, int cols, int col, vec4 low, vec4 high, const Staging& staging,
                       int terms) {
    low = low * staged_growth(staging);
    high = high * staged_growth(staging);
    vec4 firsts = staging.nibbles ? low : vec4(low.x, low.z, high.x, high.z);
    vec4 seconds = staging.nibbles ? high : vec4(low.y, low.w, high.y, high.w);
    ROLLED for (int term = terms - 1; term >= 0; term--) {
        uvec4 pairs;
        UNROLLED (j, 4) {
            pairs[j] = bf16_pair(firsts[j], seconds[j]);
            firsts[j] -= bf16(pairs[j]);
            seconds[j] -= bf16(pairs[j] >> 16);
        }
        uint* to = Words(Halves(row) + term * cols + staged_column(staging, col));
        if (!staging.tiled) *Uvec4s(to) = pairs;
        UNROLLED (j, 4)
            if (staging.tiled) to[staging.lane_cols > 4 ? 4 * j : j % 2 * 4 + j / 2] = pairs[j];
    }
}

// To the nearest even, for magnitudes up to 448. The product has e4m3's exponent, and its subnormals.
DEVICE uint to_e4m3(float value) {
    const uint bits = floatBitsToUint(fabsf(value) * 0x1p-120f);
    return min((bits + 0x7ffff + (bits >> 20 & 1)) >> 20, 0x7fU) | (floatBitsToUint(value) >> 24 & 0x80);
}

// Four columns from `col` on.
DEVICE void stage_fp8(Address row, int col, vec4 values, const Staging& staging) {
    const int i = col & (staging.lane_cols - 1), step = col & ~(4 * staging.lane_cols - 1);
    const int lane = (col & staging.lane_cols ? 1 : 0) + (col & 2 * staging.lane_cols ? 2 : 0);
    uint word = 0;
    UNROLLED (j, 4) word |= to_e4m3(values[j]) << 8 * j;
    *Words(row + step + 4 * (i + lane)) = word;
}

}  // namespace spillway
