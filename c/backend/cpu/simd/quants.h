// The matmuls of quants. They read panels, so they differ only in how a format's groups are scaled.
#pragma once

#include "backend/cpu/simd/gemm_vectors.h"
#include "backend/cpu/simd/quant_panel.h"

namespace spillway {
namespace {

// ---- Against inputs rounded to int8: Terms::quant_groups

struct Int8Group {
    int32_t words[8];
    int32_t unbias[2];  // for each scale: cancels the bias of the codes
    float sums[2];      // likewise, of the inputs
    float step;
};

struct Int8Codec {
    static constexpr int kCols = kGroupCols;
    using Inputs = Int8Group;
};

// How many words of codes byte_dot can sum without overflow; 0 if they are too large for it.
constexpr int turn_words(const QuantTraits& traits) {
    if (traits.top > kMaxByteDotCode) return 0;
    if (kMaxByteDot == INT32_MAX) return 8 / traits.scales;
    int words = 4;
    while (words * 4 * 127 * traits.top > kMaxByteDot) words /= 2;
    return words;
}

[[gnu::noinline]] void prepare_int8(uint8_t* input, const float* x, int64_t cols, int scales, int bias) {
    auto* group = reinterpret_cast<Int8Group*>(input);
    for (int64_t col = 0; col < cols; col += kGroupCols) {
        int32_t q[kGroupCols], sums[2] = {};
        int8_t bytes[kGroupCols];
        group->step = round_group(q, x + col);
        for (int i = 0; i < kGroupCols; i++) bytes[i] = int8_t(q[i]);
        UNROLLED (half, 2)
            for (int i = 0; i < kGroupCols / 2; i++) sums[half] += bytes[half * kGroupCols / 2 + i];
        if (scales == 1) sums[0] += sums[1];
        __builtin_memcpy(group->words, bytes, sizeof bytes);
        UNROLLED (half, 2) {
            group->unbias[half] = -bias * sums[half];
            group->sums[half] = float(sums[half]);
        }
        group++;
    }
}

// Codes that are too large for byte_dot are made signed, which takes 128 off their bias.
template <Format F>
void prepare_int8(uint8_t* input, const float* x, int64_t cols) {
    constexpr QuantTraits kTraits = quant_traits(int(F));
    prepare_int8(input, x, cols, kTraits.scales, kTraits.bias - (turn_words(kTraits) == 0 ? 128 : 0));
}

template <int Scales, bool HasMinimums, int TurnWords>
struct Int8Terms {
    using Codec = Int8Codec;
    static constexpr int kPartWords = 8 / Scales, kTileTokens = kRegisters == 32 ? 4 : 2;
    static constexpr bool kTakesTurns = TurnWords > 0 && kMaxByteDot < INT32_MAX;

    // totals[t][v] = the integer of one scale's part of group g.
    template <int V, int T>
    INLINE static void add_part(Ints (*totals)[V], const QuantGroup* groups, int g, const Int8Group* const* x,
                                int part) {
        Ints dots[T][V] = {};
        UNROLLED (t, T)
            UNROLLED (v, V) totals[t][v] = broadcast(x[t][g].unbias + part);
        UNROLLED (i, kPartWords) {
            UNROLLED (t, T) {
                UNROLLED (v, V) {
                    const auto w = Ints(groups[v * kPanelGroups].codes[part * kPartWords + i]);
                    const Ints inputs = broadcast(x[t][g].words + part * kPartWords + i);
                    Ints& sum = kTakesTurns ? dots[t][v] : totals[t][v];
                    sum = TurnWords > 0 ? byte_dot(sum, w, inputs)
                                        : signed_dot(sum, w ^ int32_t(0x80808080), inputs);
                    if constexpr (kTakesTurns) {
                        if ((i + 1) % TurnWords != 0) continue;
                        totals[t][v] += byte_dot_total(sum);
                        sum = Ints{};
                    }
                }
            }
        }
    }

    // sums[t * stride + v] += groups[v * kPanelGroups] times group g of token t.
    template <int V, int T>
    INLINE static void add_group(Floats* sums, int stride, const QuantGroup* groups, int g,
                                 const Int8Group* const* x, const QuantTraits&) {
        Floats terms[T][V];
        UNROLLED (part, Scales) {
            Ints totals[T][V];
            add_part<V, T>(totals, groups, g, x, part);
            UNROLLED (t, T) {
                UNROLLED (v, V) {
                    const QuantGroup& w = groups[v * kPanelGroups];
                    Floats& term = terms[t][v];
                    const Floats total = to_floats(totals[t][v]);
                    term = part == 0 ? total * w.scales[0] : fused(total, w.scales[part], term);
                    if (HasMinimums) term = fused(-w.minimums[part], splat(x[t][g].sums[part]), term);
                }
            }
        }
        UNROLLED (t, T)
            UNROLLED (v, V)
                sums[t * stride + v] = fused(terms[t][v], splat(x[t][g].step), sums[t * stride + v]);
    }
};

// ---- Against float32 inputs: Terms::float_groups

struct FloatTerms {
    struct Codec {
        static constexpr int kCols = kGroupCols;
        struct Inputs {
            float values[kCols];
        };
        INLINE static void encode(Inputs* group, const float* x) {
            __builtin_memcpy(group, x, sizeof *group);
        }
    };
    static constexpr int kTileTokens = 8;

    template <int V, int T>
    INLINE static void add_group(Floats* sums, int stride, const QuantGroup* groups, int g,
                                 const Codec::Inputs* const* x, const QuantTraits& traits) {
        static_assert(V == 1);
        const QuantGroup& w = *groups;
        Floats own[T];
        UNROLLED (t, T) own[t] = sums[t * stride];
        _Pragma("GCC unroll 1") for (int i = 0; i < 8; i++) {
            const int part = i * traits.scales / 8;
            const Floats minimum = traits.has_minimums ? w.minimums[part] : Floats{};
            UNROLLED (j, 4) {
                const Floats level = to_floats(Ints(w.codes[i] >> 8 * j & 255) - traits.bias);
                const Floats weight = w.scales[part] * level - minimum;
                UNROLLED (t, T) own[t] = fused(weight, splat(x[t][g].values[4 * i + j]), own[t]);
            }
        }
        UNROLLED (t, T) sums[t * stride] = own[t];
    }
};

// ---- The ordered kernel. As each lane has a row, the lanes of device/arithmetic.h are separate vectors.

constexpr int kQuantBatchTokens = 16;  // that share a panel

template <class Terms, int T>
[[gnu::noinline]] void add_panel(Floats (*sums)[kQuantLanes], const QuantPanel& panel, const MatmulArgs& p,
                                 int64_t token, int64_t first_group, const QuantTraits& traits) {
    const typename Terms::Codec::Inputs* x[T];
    UNROLLED (t, T) x[t] = input_of<typename Terms::Codec>(p, token + t) + first_group;
    const int groups = int(least(kPanelGroups, p.w.cols / kGroupCols - first_group));
    for (int g = 0; g < groups; g++)
        Terms::template add_group<1, T>(sums[0] + first_group % kQuantLanes + g, kQuantLanes,
                                        panel.groups + g, g, x, traits);
}

INLINE Floats sum_in_tree(Floats* lanes) {
    for (int half = kQuantLanes / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

template <class Terms>
void multiply_quant(const MatmulArgs& p) {
    constexpr int kTile = Terms::kTileTokens;
    const Weight& w = p.w;
    const QuantTraits traits = quant_traits(int(w.format));
    QuantPanel panel;
    Floats sums[kQuantBatchTokens][kQuantLanes];
    for (int64_t row = 0; row < w.rows; row += kLanes) {
        for (int64_t first = 0; first < p.tokens; first += kQuantBatchTokens) {
            const int64_t tokens = least(kQuantBatchTokens, p.tokens - first);
            __builtin_memset(sums, 0, size_t(tokens) * sizeof sums[0]);
            for (int64_t col = 0; col < w.cols; col += kPanelCols) {
                decode_panel(panel, w, row, col, first == 0);
                int64_t t = 0;
                for (; t + kTile <= tokens; t += kTile)
                    add_panel<Terms, kTile>(sums + t, panel, p, first + t, col / kGroupCols, traits);
                for (; t < tokens; t++)
                    add_panel<Terms, 1>(sums + t, panel, p, first + t, col / kGroupCols, traits);
            }
            for (int64_t t = 0; t < tokens; t++)
                store(p.y + (first + t) * p.y_stride + row, sum_in_tree(sums[t]), w.rows - row);
        }
    }
}

// One token is multiplied as its groups are decoded, with no panel between, which is up to twice as fast.
template <Format F, class Terms>
void stream_quant(const MatmulArgs& p) {
    if (p.tokens > 1) return multiply_quant<Terms>(p);
    const Weight w = p.w;
    for (int64_t row = 0; row < w.rows; row += kLanes) {
        Floats sums[kQuantLanes] = {};
        for (int64_t col = 0; col < w.cols; col += kPanelCols) {
            const Int8Group* x = input_of<Int8Codec>(p, 0) + col / kGroupCols;
            const int64_t groups = block_cols(F) == kPanelCols ? kPanelGroups : (w.cols - col) / kGroupCols;
            Floats* lanes = sums + col / kGroupCols % kQuantLanes;
            for_groups<F>(
                w, row, col, true, [&](int g, const QuantGroup& group) __attribute__((always_inline)) {
                    if (g < groups) Terms::template add_group<1, 1>(lanes + g, 0, &group, g, &x, {});
                });
        }
        store(p.y + row, sum_in_tree(sums), w.rows - row);
    }
}

// ---- The GEMM's microkernel

template <class Terms>
struct QuantMath {
    using Codec = Int8Codec;
    static constexpr int kChunkBlocks = kPanelGroups;

    struct Panel {
        QuantPanel of[kPanelVectors];
    };

    // Rows that are missing become zeros.
    INLINE static void decode(Panel& panel, int v, const Source& source) {
        if (v * kLanes >= source.w.rows) return void(panel.of[v] = {});
        const int64_t row = v * kLanes, col = source.chunk.first * kGroupCols;
        const Weight& w = source.w;
        for (int64_t r = row; r < row + kLanes && w.format == Format::nvfp4; r++)
            __builtin_prefetch(w.scales + source.next_scales + nvfp4_scales_of(r * w.cols + col), 0, 2);
        decode_panel(panel.of[v], w, row, col, false);
    }

    template <int T>
    [[gnu::noinline]] static void add_tokens(Floats* sums, const Panel& panel,
                                             const Int8Group (*x)[kChunkBlocks], int64_t groups) {
        const Int8Group* tokens[T];
        UNROLLED (t, T) tokens[t] = x[t];
        for (int g = 0; g < groups; g++) {
            asm("" ::: "memory");  // or g++ keeps a second copy of the sums on the stack
            Terms::template add_group<kPanelVectors, T>(sums, kPanelVectors, panel.of[0].groups + g, g,
                                                        tokens, {});
        }
    }

    template <int T>
    INLINE static void multiply(TileSums& sums, const Panel& panel, const Int8Group (*x)[kChunkBlocks],
                                int64_t groups) {
        constexpr int kTile = kRegisters == 32 ? 3 : 2;
        UNROLLED (i, T / kTile) add_tokens<kTile>(sums.of[i * kTile], panel, x + i * kTile, groups);
        UNROLLED (i, T % kTile) add_tokens<1>(sums.of[T - 1 - i], panel, x + T - 1 - i, groups);
    }
};

// ---- The table

constexpr Arithmetic quant_arithmetic(Terms terms) {
    return {kFusesMultiplyAdd ? terms : Terms::unknown, false, kQuantLanes, INT32_MAX};
}

// The portable kernels are not worth a copy for each format.
template <Format F, class Int8>
constexpr auto ordered_quant_kernel() {
    if constexpr (kFusesMultiplyAdd)
        return stream_quant<F, Int8>;
    else
        return multiply_quant<Int8>;
}

template <Format F>
constexpr MatmulKernels rounded_quant_kernels() {
    constexpr QuantTraits kTraits = quant_traits(int(F));
    using Int8 = Int8Terms<kTraits.scales, kTraits.has_minimums, turn_words(kTraits)>;
    return {{input_bytes<Int8Codec>, prepare_int8<F>, ordered_quant_kernel<F, Int8>(),
             quant_arithmetic(Terms::quant_groups)},
            {input_bytes<Int8Codec>,
             prepare_int8<F>,
             gemm<VectorMicrokernel<QuantMath<Int8>>>,
             {},
             kQuantBatchTokens}};
}

constexpr QuantKernels quant_table() {
    constexpr MatmulKernel kExact = {input_bytes<FloatTerms::Codec>, prepare<FloatTerms::Codec>,
                                     multiply_quant<FloatTerms>, quant_arithmetic(Terms::float_groups)};
#define KERNELS_OF(name, ...) rounded_quant_kernels<Format::name>(),
    return {{kExact, kExact}, {QUANTS(KERNELS_OF)}};
#undef KERNELS_OF
}

}  // namespace
}  // namespace spillway
