// The GEMM's microkernel for FP8 and MXFP8 weights on x86, in 16-bit integers: one instruction multiplies
// twice as many of those as of floats.
//
// An e4m3 value is an integer multiple of 2^-9, with up to 18 bits. The upper 15 are multiplied for every
// weight. The lower three are zero unless the value is under 1/8, as few are when a block's largest is near
// 448. So they are multiplied only in the columns where a panel has any.
#pragma once

#include "backend/cpu/simd/gemm_vectors.h"

namespace spillway {
namespace {

constexpr int kLowBits = 3;

// One group of inputs, rounded to 12 bits: few enough that its sum fits an int32.
template <Format F>
struct ShortCodec {
    static constexpr Format kFormat = F;
    static constexpr int kCols = kGroupCols, kWords = kGroupCols / 2;

    struct Inputs {
        int32_t words[kWords];  // of each four columns the even ones, and then the odd ones
        float scale;            // includes the unit of the weights' upper bits
    };

    INLINE static void encode(Inputs* group, const float* x) {
        int32_t exponent = 0;
        for (int i = 0; i < kCols; i++) exponent = std::max(exponent, load<int32_t>(x + i) & 0x7f800000);
        const float power = uintBitsToFloat(exponent),
                    inverse = power > kLeastInt8Magnitude ? 1024 / power : 0;
        int32_t q[kCols];
        UNROLLED (v, kCols / kLanes)
            store(reinterpret_cast<float*>(q) + v * kLanes, load(x + v * kLanes) * inverse + kRounder);
        int16_t shorts[kCols];
        for (int i = 0; i < kCols; i++) shorts[i] = int16_t(q[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
        __builtin_memcpy(group->words, shorts, sizeof shorts);
        group->scale = power / 1024 * (0x1p-9f * (1 << kLowBits));
    }
};

struct SplitWeights {
    Ints high, low;
};

// Each lane of 16 bits has an e4m3 code in its high byte.
INLINE SplitWeights split_e4m3(Shorts codes) {
    // For each exponent, the power of two that multiplies the significand, in units of 2^-9.
    constexpr auto powers = []<int Shift>() {
        using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
        return []<int... I>(std::integer_sequence<int, I...>) {
            return Bytes{uint8_t(1 << std::max(I % 16 - 1, 0) >> Shift)...};
        }
        (std::make_integer_sequence<int, sizeof(Ints)>{});
    };
    const Shorts exponent = codes >> 11 & 15, sign = codes >> 15;
    const auto byte_of = [&](auto table) { return Pairs(lookup(Ints(table), Ints(exponent))); };
    const auto significand = Pairs((codes >> 8 & 7) | ((exponent > 0) & 8));
    const Pairs small = significand * (byte_of(powers.template operator()<0>()) & 7);
    const Pairs large = significand * (byte_of(powers.template operator()<kLowBits>()) |
                                       byte_of(powers.template operator()<kLowBits + 8>()) << 8);
    const auto with_sign = [&](Pairs magnitude) { return Ints((Shorts(magnitude) ^ sign) - sign); };
    return {with_sign(large + (small >> kLowBits)), with_sign(small & 7)};
}

template <Format F>
struct ShortMath {
    using Codec = ShortCodec<F>;
    static constexpr int kChunkBlocks = 64 / kLanes;  // so that the upper bits take 16 kB at most

    struct Panel {
        Ints high[kChunkBlocks][Codec::kWords][kPanelVectors];
        Floats scales[kChunkBlocks][kPanelVectors];
        uint32_t has_low[kChunkBlocks];  // a bit for each word
        Ints low[kChunkBlocks][Codec::kWords][kPanelVectors];
    };

    INLINE static void decode(Panel& panel, int v, const Source& source) {
        constexpr int kCols = kChunkBlocks * kGroupCols;
        const Source s = source;
        const int64_t col = s.chunk.first * kGroupCols, cols = least(kCols, s.w.cols - col);
        alignas(64) uint8_t codes[kLanes][kCols];
        for (int r = 0; r < kLanes; r++) {
            const Row row = source_row<F>(s, v * kLanes + r, col);
            IntegerMath<F>::template copy_padded<kCols>(codes[r], row.codes, cols);
            for (int64_t g = 0; g < s.chunk.count; g++) {
                const uint8_t* scale = from_column<F>(row, g * kGroupCols).scales;
                panel.scales[g][v][r] = F == Format::fp8 ? float_at(scale) : e8m0(*scale);
            }
        }
        for (int64_t g = 0; g < s.chunk.count; g++) {
            Ints quads[kGroupCols / 4];
            UNROLLED (half, 2)
                load_transposed(quads + 4 * half, codes[0] + g * kGroupCols + 16 * half, kCols);
            uint32_t has_low = v == 0 ? 0 : panel.has_low[g];
            UNROLLED (i, Codec::kWords) {
                const SplitWeights w = split_e4m3(Shorts(Pairs(quads[i / 2]) << (i % 2 ? 0 : 8)));
                panel.high[g][i][v] = w.high;
                panel.low[g][i][v] = w.low;
                has_low |= uint32_t(has_any_bit(w.low)) << i;
            }
            panel.has_low[g] = has_low;
        }
    }

    template <int T>
    [[gnu::noinline]] static void multiply(TileSums& sums, const Panel& panel,
                                           const typename Codec::Inputs (*x)[kChunkBlocks], int64_t groups) {
        for (int64_t g = 0; g < groups; g++) {
            asm("" : "+m"(sums));  // or g++ keeps a second copy of them on the stack
            Ints dots[T][kPanelVectors] = {};
            const auto add_word = [&](const Ints* w, int i) __attribute__((always_inline)) {
                UNROLLED (t, T)
                    UNROLLED (v, kPanelVectors)
                        dots[t][v] = short_dot(dots[t][v], w[v], broadcast(x[t][g].words + i));
            };
            if (panel.has_low[g] != 0) {
                for (uint32_t left = panel.has_low[g]; left != 0; left &= left - 1)
                    add_word(panel.low[g][std::countr_zero(left)], std::countr_zero(left));
                UNROLLED (t, T)
                    UNROLLED (v, kPanelVectors) dots[t][v] >>= kLowBits;
            }
            UNROLLED (i, Codec::kWords) add_word(panel.high[g][i], i);
            UNROLLED (t, T)
                UNROLLED (v, kPanelVectors)
                    add_scaled(sums.of[t][v], dots[t][v], panel.scales[g][v], x[t][g].scale);
        }
    }
};

constexpr Kernels with_short_gemms(Kernels kernels) {
    kernels.rounded[int(Format::fp8)].gemm = vector_gemm<ShortMath<Format::fp8>>();
    kernels.rounded[int(Format::mxfp8)].gemm = vector_gemm<ShortMath<Format::mxfp8>>();
    return kernels;
}

}  // namespace
}  // namespace spillway
