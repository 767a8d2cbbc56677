// A codec is one weight format in one arithmetic, seen kCols columns at a time:
//   Weights decode(Row)                  a block of one row, ready to multiply
//   void encode(Inputs*, const float*)   the same columns of one token
//   accumulate<R, T>(sums, w, x)         sums[r][t] += lane-wise products of w[r] and x[t]
//   Floats kDot(sum, w, x)               the same for one vector of each, in the codecs of floats
// kTerms and kRoundsToBf16 say which columns a lane adds, and how, in the words of device/arithmetic.h.
// Four rows by kTileTokens tokens is the tile that fills the registers.
#pragma once

#include "backend/cpu/simd/vector.h"

namespace spillway {
namespace {

using Pairs = uint16_t __attribute__((vector_size(sizeof(Ints))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));

INLINE Floats dot_floats(Floats sum, Ints w, Ints x) { return fused(Floats(w), Floats(x), sum); }

// Any format against float32 inputs.
template <Format F>
struct FloatCodec {
    static constexpr Format kFormat = F;
    static constexpr int kVectors = kHasE4m3<F> ? 4 : 2, kCols = kVectors * kLanes;
    static constexpr int kTileTokens = kRegisters == 32 ? 4 : 3;
    // These formats widen with shifts alone if even and odd columns go to separate vectors, so the inputs are
    // split in the same way.
    static constexpr bool kParted = F == Format::bf16 || kHasE4m3<F>;
    static constexpr Terms kTerms = kParted ? Terms::pairs : Terms::singles;
    static constexpr bool kRoundsToBf16 = false;
    static constexpr auto kDot = dot_floats;

    struct Weights {
        Floats part[kVectors];
    };
    using Inputs = Weights;

    INLINE static Weights decode(Row row) {
        if constexpr (F == Format::bf16) {
            const Ints pairs = load<Ints>(row.codes);
            return {{Floats(pairs & ~0xffff), Floats(shift_left(pairs, 16))}};
        } else if constexpr (kHasE4m3<F>) {
            const auto pairs = load<Pairs>(row.codes);
            const Shorts even = e4m3_as_f16(Shorts(pairs << 8)), odd = e4m3_as_f16(Shorts(pairs));
            const Row half = from_column<F>(row, kCols / 2);
            return {{scaled_fp8<F>(odd, 0, row), scaled_fp8<F>(even, 0, row), scaled_fp8<F>(odd, 1, half),
                     scaled_fp8<F>(even, 1, half)}};
        } else {
            return {{load_weights<F>(row), load_weights<F>(from_column<F>(row, kLanes))}};
        }
    }

    INLINE static void encode(Inputs* block, const float* x) {
        float parted[kCols];
        for (int first = 0; first < kCols; first += 2 * kLanes) {
            for (int lane = 0; lane < kLanes; lane++) {
                parted[first + lane] = x[first + 2 * lane + 1];
                parted[first + kLanes + lane] = x[first + 2 * lane];
            }
        }
        __builtin_memcpy(block, kParted ? parted : x, sizeof *block);
    }

    template <int R, int T>
    INLINE static void accumulate(Floats (*sums)[T], const Weights* w, const Inputs* const* x) {
        UNROLLED (v, kVectors)
            UNROLLED (t, T)
                UNROLLED (r, R) sums[r][t] = fused(w[r].part[v], x[t]->part[v], sums[r][t]);
    }
};

// Rounds a group of inputs to int8, which are the low bytes of q; returns the group's scale. Comparing
// magnitudes as integers keeps a NaN.
INLINE float round_group(int32_t* q, const float* x) {
    int32_t top = 0;
    for (int i = 0; i < kGroupCols; i++) {
        const int32_t magnitude = load<int32_t>(x + i) & INT32_MAX;
        top = magnitude > top ? magnitude : top;
    }
    const float largest = uintBitsToFloat(top), inverse = largest > kLeastInt8Magnitude ? 127 / largest : 0;
    UNROLLED (v, kGroupCols / kLanes) {
        const Floats rounded = load(x + v * kLanes) * inverse + kRounder;
        __builtin_memcpy(q + v * kLanes, &rounded, sizeof rounded);
    }
    return largest / 127;
}

// Which run of 16 bytes a lane holds, once four vectors have been through transpose_quads.
template <class Lane>
constexpr Lane run_of(Lane lane) {
    return (lane & 3) * (kLanes / 4) + (lane >> 2);
}

// A group of nibbles is summed in this many rounds, so that byte_dot does not overflow.
template <Format F>
constexpr int kNibbleTurns = pieces(int64_t(kGroupCols) * kCodeBias<F> * 127, kMaxByteDot);

// Each four bytes of a group decode into two words: the low nibbles, and the high ones. This is the column of
// a byte of those eight words.
constexpr int nibble_column(int word, int byte) { return word / 2 * 8 + 2 * byte + word % 2; }

// MXFP4 or q4 against inputs rounded to int8, with a scale for each 32.
//
// A block is kLanes groups, transposed so that each lane holds one whole group. Eight byte dot products
// then finish kLanes groups, and scaling costs one multiply for all of them. The weights stay as the
// checkpoint has them; the inputs are laid out to match.
template <Format F>
struct NibbleCodec {
    static constexpr Format kFormat = F;
    static constexpr int kCols = kLanes * kGroupCols;
    static constexpr Terms kTerms = Terms::integer_groups;
    static constexpr bool kRoundsToBf16 = false;
    static constexpr int kTileTokens = kRegisters == 32 ? 3 : 2;
    static constexpr int kTurns = kNibbleTurns<F>;

    struct Weights {
        Ints part[8];
        Floats scale;
    };
    struct Inputs {
        Ints part[8];
        Ints unbias[kTurns];  // the sums that cancel kCodeBias
        Floats scale;         // halved for MXFP4, whose codes are doubled
    };

    template <int... Lane>
    INLINE static Floats scales_of(Row row, std::integer_sequence<int, Lane...>) {
        if constexpr (F == Format::mxfp4)
            return Floats(shift_left(lookup(repeat_lane_bytes(row.scales), Ints{run_of(Lane)...}) & 255, 23));
        const Ints scales = shift_left(widen_u16(row.scales), 16);
        return Floats(__builtin_shufflevector(scales, scales, run_of(Lane)...));
    }

    INLINE static Weights decode(Row row) {
        Ints words[4];
        UNROLLED (i, 4) words[i] = load<Ints>(row.codes + i * sizeof(Ints));
        transpose_quads(words);
        Weights w;
        UNROLLED (d, 4) {
            w.part[2 * d] = biased_codes<F>(words[d] & 0x0f0f0f0f);
            w.part[2 * d + 1] = biased_codes<F>(words[d] >> 4 & 0x0f0f0f0f);
        }
        w.scale = scales_of(row, std::make_integer_sequence<int, kLanes>{});
        return w;
    }

    INLINE static void encode(Inputs* block, const float* x) {
        uint8_t bytes[8][kLanes][4], negated[8][kLanes][4];
        for (int lane = 0; lane < kLanes; lane++) {
            int32_t q[kGroupCols];
            block->scale[lane] =
                (F == Format::mxfp4 ? 0.5f : 1) * round_group(q, x + run_of(lane) * kGroupCols);
            UNROLLED (part, 8)
                UNROLLED (j, 4) bytes[part][lane][j] = uint8_t(q[nibble_column(part, j)]);
        }
        for (size_t i = 0; i < sizeof bytes; i++)
            reinterpret_cast<uint8_t*>(negated)[i] = uint8_t(-reinterpret_cast<uint8_t*>(bytes)[i]);
        UNROLLED (turn, kTurns) block->unbias[turn] = Ints{};
        UNROLLED (part, 8) {
            Ints& unbias = block->unbias[part * kTurns / 8];
            block->part[part] = load<Ints>(bytes[part]);
            unbias = byte_dot(unbias, Ints{} + kCodeBias<F> * 0x01010101, load<Ints>(negated[part]));
        }
    }

    template <int R, int T>
    INLINE static void accumulate(Floats (*sums)[T], const Weights* w, const Inputs* const* x) {
        Ints totals[R][T] = {};
        UNROLLED (turn, kTurns) {
            Ints dots[R][T];
            UNROLLED (t, T)
                UNROLLED (r, R) dots[r][t] = x[t]->unbias[turn];
            UNROLLED (i, 8 / kTurns) {
                const int part = turn * 8 / kTurns + i;
                UNROLLED (r, R)
                    UNROLLED (t, T) dots[r][t] = byte_dot(dots[r][t], w[r].part[part], x[t]->part[part]);
            }
            UNROLLED (r, R)
                UNROLLED (t, T) totals[r][t] += byte_dot_total(dots[r][t]);
        }
        UNROLLED (r, R)
            UNROLLED (t, T) sums[r][t] = fused(to_floats(totals[r][t]), w[r].scale * x[t]->scale, sums[r][t]);
    }
};

// q8 against the same inputs, and transposed likewise; here a lane holds half a group.
struct ByteCodec {
    static constexpr Format kFormat = Format::q8;
    static constexpr int kCols = kLanes * kGroupCols / 2;
    static constexpr Terms kTerms = Terms::integer_groups;
    static constexpr bool kRoundsToBf16 = false;
    static constexpr int kTileTokens = kRegisters == 32 ? 3 : 2;

    struct Weights {
        Ints part[4];
        Floats scale;
    };
    struct Inputs {
        Ints part[4];
        Ints unbias;  // cancels what signed_dot adds whatever the weights
        Floats scale;
    };

    INLINE static void load_parts(Ints* parts, const uint8_t* bytes) {
        UNROLLED (i, 4) parts[i] = load<Ints>(bytes + i * sizeof(Ints));
        transpose_quads(parts);
    }

    INLINE static Weights decode(Row row) {
        Weights w;
        load_parts(w.part, row.codes);
        const Ints both_bytes = (run_of(lane_numbers()) & ~1) * 0x0101 + 0x0100;
        w.scale = Floats(shift_left(lookup(repeat_lane_bytes(row.scales), both_bytes), 16));
        return w;
    }

    INLINE static void encode(Inputs* block, const float* x) {
        int32_t q[kCols];
        uint8_t bytes[kCols];
        float steps[kLanes / 2];
        for (int g = 0; g < kLanes / 2; g++) steps[g] = round_group(q + g * kGroupCols, x + g * kGroupCols);
        for (int i = 0; i < kCols; i++) bytes[i] = uint8_t(q[i]);
        UNROLLED (lane, kLanes) block->scale[lane] = steps[run_of(lane) / 2];
        load_parts(block->part, bytes);
        Ints bias = {};
        UNROLLED (part, 4) bias = signed_dot(bias, Ints{}, block->part[part]);
        block->unbias = -bias;
    }

    template <int R, int T>
    INLINE static void accumulate(Floats (*sums)[T], const Weights* w, const Inputs* const* x) {
        UNROLLED (r, R) {
            Ints dots[T];
            UNROLLED (t, T) dots[t] = x[t]->unbias;
            UNROLLED (part, 4)
                UNROLLED (t, T) dots[t] = signed_dot(dots[t], w[r].part[part], x[t]->part[part]);
            UNROLLED (t, T) sums[r][t] = fused(to_floats(dots[t]), w[r].scale * x[t]->scale, sums[r][t]);
        }
    }
};

}  // namespace
}  // namespace spillway
