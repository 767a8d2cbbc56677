// A stage's weights as the tensor cores take them: in BF16, or in FP8 if the tokens are.
//
// What a fragment cannot hold of a scale goes into the *unit* of its row: the row's sums are kept in
// multiples of that, and are converted when it changes. So they need no second set of registers.
#pragma once

#include "backend/gpu/nvidia/tiles.h"

namespace spillway {

template <class S>
struct RowUnits {
    static constexpr float kLeast = 0x1p-100f;

    float units[S::kLaneRows];
    float floors[S::kLaneRows];

    DEVICE explicit RowUnits(float first = kLeast) {
        UNROLLED (i, S::kLaneRows) {
            units[i] = first;
            floors[i] = kLeast;
        }
    }

    DEVICE void change(TileSums<S>& sums, int row, float next) {
        if (next == units[row]) return;
        const float ratio = quick_divide(units[row], next);
        units[row] = next;
        UNROLLED (i, S::kTokens / 4) sums[row / 2][i / 2][row % 2 * 2 + i % 2] *= ratio;
    }

    // For a unit that is a whole scale. It stays above 2^-40 of the largest so far, so that no sum overflows
    // when a block of zeros follows.
    DEVICE void follow(TileSums<S>& sums, int row, float scale) {
        floors[row] = fmaxf(floors[row], fabsf(scale) * 0x1p-40f);
        change(sums, row, fabsf(scale) < floors[row] ? floors[row] : scale);
    }
};

// Each of the structs below has a row's units, unpacks a stage, and prepares the sums for each of its runs.

// ---- BF16

// An FP8 scale is split. Its exponent, up to what still fits beside 2^120, goes into the weights, which that
// leaves exact; the rest is the unit.
DEVICE uint exponent_of(uint scale) { return min(scale >> 23 & 255, 134U); }

DEVICE float rest_of(uint scale) {
    return exponent_of(scale) == 0 ? 1 : uintBitsToFloat(scale) * e8m0(254 - exponent_of(scale));
}

template <class Codec>
DEVICE void unpack_scaled(uint (&a)[4], const Packed (&rows)[2], int k) {
    unpack<Codec>(a, rows, k);
    UNROLLED (i, Codec::kFormat == Format::fp8 ? 4 : 0) {
        const uint exponent = exponent_of(rows[i % 2].scale);
        a[i] = multiply_bf16_pairs(a[i], exponent == 0 ? 0 : powers_of_two(exponent + Codec::kShrink));
    }
}

template <class S>
struct Bf16Weights {
    using Codec = typename S::Codec;

    RowUnits<S> rows{S::kHasRuns            ? RowUnits<S>::kLeast
                     : kHasExponents<Codec> ? e8m0(127 + kExponentUnitBits)
                                            : 1};
    uint run_scales[S::kLaneRows][(S::kRuns + 1) / 2];

    DEVICE void begin_run(TileSums<S>& sums, int run) {
        UNROLLED (i, S::kHasRuns ? S::kLaneRows : 0)
            rows.follow(sums, i, bf16(run_scales[i][run / 2] >> run % 2 * 16));
    }

    DEVICE void unpack_stage(TileWeights<S>& a, TileSums<S>& sums, const StageRing<S>& ring) {
        UNROLLED (step, S::kSteps)
            UNROLLED (f, S::kFragments) {
                const Packed w[] = {ring.read(step, 2 * f), ring.read(step, 2 * f + 1)};
                UNROLLED (k, S::kStepDepth) unpack_scaled<Codec>(a[step * S::kStepDepth + k][f], w, k);
                UNROLLED (i, Codec::kFormat == Format::fp8 && step == 0 ? 2 : 0)
                    rows.change(sums, 2 * f + i, rest_of(w[i].scale));
            }
        UNROLLED (i, S::kLaneRows)
            UNROLLED (word, S::kRuns / 2) run_scales[i][word] = Words(ring.scales_in(ring.slot, i))[word];
    }
};

// ---- FP8. A stage has 128 columns.

// FP8 weights go in as they are, and their scale is the unit. MXFP4's are looked up as e4m3, times their
// scale over the unit. That is exact unless a scale is below 2^-12 of the largest in those 128 columns, where
// the tensor cores' sums have no bits left either.
template <class S>
struct Fp8Weights {
    static constexpr int kLevelBits = 6;  // the largest level, 6, then reads as 384

    RowUnits<S> rows;
    uint levels[2] = {};  // MXFP4's eight magnitudes, each halved as often as the lane's index says

    DEVICE Fp8Weights() {
        UNROLLED (i, has_nibbles(S::Codec::kFormat) ? 8 : 0)
            levels[i / 4] |= to_e4m3(e2m1(i) * e8m0(127 + kLevelBits - lane_index())) << i % 4 * 8;
    }

    DEVICE void begin_run(TileSums<S>&, int) {}

    // Of the scale whose levels are not halved.
    DEVICE uint top_exponent(int row) const { return (floatBitsToUint(rows.units[row]) >> 23) + kLevelBits; }

    // How often the lane's levels are halved, in the low five bits. The unit stays while all the row's four
    // `exponents` are within seven of its top.
    DEVICE uint find_halvings(TileSums<S>& sums, int row, uint exponents) {
        const uint shift = threadIdx.x % 4 * 8, gaps = top_exponent(row) * 0x01010101 - exponents;
        if ((gaps & 0xf8f8f8f8) == 0) return gaps >> shift;
        uint largest = 0;
        UNROLLED (i, 4) largest = max(largest, exponents >> 8 * i & 255);
        rows.follow(sums, row, e8m0(largest) * e8m0(127 + 2 - kLevelBits));
        return min(top_exponent(row) - (exponents >> shift & 255), 31U);
    }

    DEVICE void unpack_nibbles(TileWeights<S>& a, int row, const uint4& codes, uint halvings) const {
        const uint low = __shfl_sync(0xffffffff, levels[0], halvings % 32),
                   high = __shfl_sync(0xffffffff, levels[1], halvings % 32);
        UNROLLED (k, 4) {
            const uint word = word_of(codes, k), magnitudes = word & 0x77777777;
            UNROLLED (half, 2)
                a[k][row / 2][2 * half + row % 2] =
                    pick_bytes(low, high, magnitudes >> 16 * half) |
                    (pick_bytes(word << 4, word, half ? 0x7362 : 0x5140) & 0x80808080);
        }
    }

    DEVICE void unpack_stage(TileWeights<S>& a, TileSums<S>& sums, const StageRing<S>& ring) {
        UNROLLED (row, S::kLaneRows) {
            const uint scales = *reinterpret_cast<const uint*>(ring.scales_in(ring.slot, row));
            if constexpr (has_nibbles(S::Codec::kFormat)) {
                unpack_nibbles(a, row, ring.read(0, row).codes, find_halvings(sums, row, scales));
            } else {
                UNROLLED (i, 8)
                    a[i / 2][row / 2][i % 2 * 2 + row % 2] = word_of(ring.read(i / 4, row).codes, i % 4);
                rows.follow(sums, row, uintBitsToFloat(scales));
            }
        }
    }
};

}  // namespace spillway
