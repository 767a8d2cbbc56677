// The codecs for AVX-512 with BF16 and VBMI.
#pragma once

#include "backend/cpu/simd/codecs.h"

namespace spillway {
namespace {

// Two BF16 products a lane in one instruction.
INLINE Floats dot_pairs(Floats sum, Ints w, Ints x) {
    return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x));
}

// BF16 against inputs rounded to BF16.
struct Bf16PairCodec {
    static constexpr Format kFormat = Format::bf16;
    static constexpr int kCols = 2 * kLanes;
    static constexpr Terms kTerms = Terms::pairs;
    static constexpr bool kRoundsToBf16 = true;
    static constexpr auto kDot = dot_pairs;
    static constexpr int kTileTokens = 4;

    using Weights = Ints;
    using Inputs = Ints;

    INLINE static Weights decode(Row row) { return load<Ints>(row.codes); }

    INLINE static void encode(Inputs* block, const float* x) {
        *block = Ints(_mm512_cvtne2ps_pbh(load(x + kLanes), load(x)));
    }

    template <int R, int T>
    INLINE static void accumulate(Floats (*sums)[T], const Weights* w, const Inputs* const* x) {
        UNROLLED (t, T)
            UNROLLED (r, R) sums[r][t] = dot_pairs(sums[r][t], w[r], *x[t]);
    }
};

// Every e4m3 value is a BF16 value, so FP8 can use the same instruction. Its two bytes are looked up 64
// at a time, and a block's scale is applied once, to the sum of the block's columns. Of MXFP8 each lane gets
// columns of one group, and that group's scale.
template <Format F>
struct Fp8PairCodec {
    static constexpr Format kFormat = F;
    static constexpr int kCols = kBlockSide;
    static constexpr Terms kTerms = Terms::block_pairs;
    static constexpr bool kRoundsToBf16 = true;
    static constexpr auto kDot = dot_pairs;
    static constexpr int kTileTokens = 3;

    // Of every 16 columns, part[2 * h] has the first 8 and part[2 * h + 1] the rest; h is the half of the
    // block, or of MXFP8's group.
    struct Weights {
        Ints part[4];
        Floats scale;
    };
    struct Inputs {
        Ints part[4];
    };

    // One byte of the BF16 form of 64 codes from First on, for the shuffles.
    template <int Byte, int First>
    INLINE static __m512i byte_table() {
        using Bytes = uint8_t __attribute__((vector_size(64)));
        constexpr Bytes kTable = []<int... I>(std::integer_sequence<int, I...>) {
            return Bytes{uint8_t(e4m3_magnitude_as_bf16(First + I) >> 8 * Byte)...};
        }
        (std::make_integer_sequence<int, 64>{});
        return __m512i(kTable);
    }

    INLINE static __m512i load_half(const uint8_t* codes, int h) {
        if constexpr (F == Format::fp8) return load<__m512i>(codes + 64 * h);
        const auto first = load<__m512i>(codes), second = load<__m512i>(codes + 64);
        return h == 0 ? _mm512_shuffle_i32x4(first, second, 0x88) : _mm512_shuffle_i32x4(first, second, 0xdd);
    }

    INLINE static Floats load_scales(const uint8_t* scales) {
        if constexpr (F == Format::fp8) return splat(float_at(scales));
        const Ints all = Ints{} + load<int32_t>(scales);
        return Floats(shift_left(all >> (lane_numbers() & ~3) * 2 & 255, 23));
    }

    INLINE static Weights decode(Row row) {
        Weights w;
        UNROLLED (h, 2) {
            const __m512i codes = load_half(row.codes, h);
            const __m512i low = _mm512_permutex2var_epi8(byte_table<0, 0>(), codes, byte_table<0, 64>());
            const __m512i high = _mm512_permutex2var_epi8(byte_table<1, 0>(), codes, byte_table<1, 64>()) |
                                 (codes & _mm512_set1_epi8(INT8_MIN));
            w.part[2 * h] = Ints(_mm512_unpacklo_epi8(low, high));
            w.part[2 * h + 1] = Ints(_mm512_unpackhi_epi8(low, high));
        }
        w.scale = load_scales(row.scales);
        return w;
    }

    INLINE static void encode(Inputs* block, const float* x) {
        constexpr int kHalfCols = F == Format::fp8 ? 64 : 16, kRunCols = F == Format::fp8 ? 16 : kGroupCols;
        UNROLLED (part, 4) {
            float picked[2 * kLanes];
            UNROLLED (i, 4)
                __builtin_memcpy(picked + 8 * i, x + part / 2 * kHalfCols + kRunCols * i + part % 2 * 8,
                                 8 * sizeof(float));
            Bf16PairCodec::encode(block->part + part, picked);
        }
    }

    template <int R, int T>
    INLINE static void accumulate(Floats (*sums)[T], const Weights* w, const Inputs* const* x) {
        Floats dots[R][T] = {};
        UNROLLED (part, 4)
            UNROLLED (r, R)
                UNROLLED (t, T) dots[r][t] = dot_pairs(dots[r][t], w[r].part[part], x[t]->part[part]);
        UNROLLED (r, R)
            UNROLLED (t, T) sums[r][t] = fused(dots[r][t], w[r].scale, sums[r][t]);
    }
};

// For GEMMs, whose panels have one scale a row. An MXFP8 weight times its scale is still a BF16 value.
struct Mxfp8PairCodec {
    static constexpr Format kFormat = Format::mxfp8;
    static constexpr int kCols = 4 * kLanes;
    static constexpr auto kDot = dot_pairs;

    struct Weights {
        Ints part[2];
    };
    using Inputs = Weights;

    INLINE static Weights decode(Row row) {
        const auto floats = FloatCodec<kFormat>::decode(row);
        Weights w;
        UNROLLED (i, 2)
            w.part[i] = (Ints(floats.part[2 * i]) & ~0xffff) | Ints(Bits(floats.part[2 * i + 1]) >> 16);
        return w;
    }

    INLINE static void encode(Inputs* block, const float* x) {
        UNROLLED (i, 2) Bf16PairCodec::encode(block->part + i, x + 2 * kLanes * i);
    }
};

}  // namespace
}  // namespace spillway
