// The GEMM's microkernels for vector registers. A panel is transposed, so that each lane has a row of weights
// of its own, and 32 bits of one token's inputs are broadcast against it. No sum crosses lanes, and a
// tile may have any number of tokens.
#pragma once

#include "backend/cpu/simd/codecs.h"
#include "backend/cpu/simd/gemm.h"

namespace spillway {
namespace {

// A tile that fills the registers.
constexpr int kPanelVectors = kRegisters / 8, kVectorTileTokens = 6;

struct TileSums {
    Floats of[kVectorTileTokens][kPanelVectors];
};

INLINE Ints broadcast(const void* word) { return Ints{} + load<int32_t>(word); }

// The microkernel around `Math`, which has the Panel, `decode`, and `multiply` for a constant number of
// tokens.
template <class Math>
struct VectorMicrokernel {
    using Codec = typename Math::Codec;
    using Panel = typename Math::Panel;
    using Sums = TileSums;
    static constexpr int kPanelRows = kPanelVectors * kLanes, kChunkBlocks = Math::kChunkBlocks;
    static constexpr int kTileTokens = kVectorTileTokens, kTokenMultiple = 1;

    struct Inputs {
        typename Codec::Inputs of[kTileTokens][kChunkBlocks];
    };

    static void decode(Panel& panel, const Source& source) {
        _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; v++) Math::decode(panel, v, source);
    }

    static void pack(Inputs& inputs, const MatmulArgs& p, Range tile, Range chunk) {
        for (int64_t t = 0; t < tile.count; t++)
            __builtin_memcpy(inputs.of[t], input_of<Codec>(p, tile.first + t) + chunk.first,
                             chunk.count * sizeof inputs.of[0][0]);
    }

    template <int T = kTileTokens>
    INLINE static void multiply(Sums& sums, const Panel& panel, const Inputs& inputs, int64_t tokens,
                                int64_t blocks) {
        if constexpr (T > 1)
            if (tokens < T) return multiply<T - 1>(sums, panel, inputs, tokens, blocks);
        Math::template multiply<T>(sums, panel, inputs.of, blocks);
    }

    static void store(float* y, int64_t y_stride, const Sums& sums, int64_t tokens, int64_t rows) {
        for (int64_t t = 0; t < tokens; t++)
            UNROLLED (v, kPanelVectors)
                spillway::store(y + t * y_stride + v * kLanes, sums.of[t][v], rows - v * kLanes);
    }
};

constexpr int kChunkWords = kLanes == 16 ? 64 : 256;  // so that a panel is 16 kB at most

struct FloatPanel {
    Ints words[kChunkWords][kPanelVectors];
    Floats scales[kPanelVectors];
};

// x is [T, kChunkWords].
template <auto Dot, bool Scales, int T>
[[gnu::noinline]] void multiply_words(TileSums& sums, const FloatPanel& panel, const int32_t* x,
                                      int64_t words) {
    Floats dots[T][kPanelVectors] = {};
    int64_t i = 0;
    do {
        UNROLLED (step, 2) {
            UNROLLED (t, T) {
                const Ints word = broadcast(x + t * kChunkWords + i);
                UNROLLED (v, kPanelVectors) dots[t][v] = Dot(dots[t][v], panel.words[i][v], word);
            }
            i++;
        }
    } while (i < words);
    UNROLLED (t, T)
        UNROLLED (v, kPanelVectors)
            sums.of[t][v] =
                Scales ? fused(dots[t][v], panel.scales[v], sums.of[t][v]) : sums.of[t][v] + dots[t][v];
}

// For a codec of floats. Each 32-bit word of its Weights meets the same word of its Inputs.
template <class C>
struct FloatMath {
    using Codec = C;
    using Panel = FloatPanel;
    static constexpr int kBlockWords = sizeof(typename C::Inputs) / 4;
    static constexpr int kChunkBlocks = kChunkWords / kBlockWords;
    static_assert(!kScalesBlocks<C> || kChunkBlocks == 1);

    INLINE static void decode(Panel& panel, int v, const Source& source) {
        typename C::Weights rows[kLanes][kChunkBlocks];
        decode_rows<C>(rows, v * kLanes, kLanes, source);
        for (int64_t i = 0; i < source.chunk.count * kBlockWords; i += 4) {
            Ints words[4];
            load_transposed(words, reinterpret_cast<const int32_t*>(rows) + i, sizeof rows[0]);
            UNROLLED (j, 4) panel.words[i + j][v] = words[j];
        }
        if constexpr (kScalesBlocks<C>)
            UNROLLED (r, kLanes) panel.scales[v][r] = rows[r][0].scale[0];
    }

    template <int T>
    INLINE static void multiply(TileSums& sums, const Panel& panel,
                                const typename C::Inputs (*x)[kChunkBlocks], int64_t blocks) {
        multiply_words<C::kDot, kScalesBlocks<C>, T>(sums, panel, reinterpret_cast<const int32_t*>(x),
                                                     blocks * kBlockWords);
    }
};

// One group of inputs, rounded to int8, for MXFP4, q8 or q4 weights.
template <Format F>
struct GroupCodec {
    static constexpr Format kFormat = F;
    static constexpr int kCols = kGroupCols, kWords = kGroupCols / 4;

    struct Inputs {
        int32_t words[kWords];
        int32_t unbias;  // as in NibbleCodec and ByteCodec
        float scale;
    };

    INLINE static Ints dot(Ints sum, Ints w, Ints x) {
        return has_nibbles(F) ? byte_dot(sum, w, x) : signed_dot(sum, w, x);
    }

    INLINE static void encode(Inputs* group, const float* x) {
        int32_t q[kCols];
        uint8_t bytes[kCols], negated[kCols];
        group->scale = (F == Format::mxfp4 ? 0.5f : 1) * round_group(q, x);
        for (int i = 0; i < kCols; i++)
            bytes[i] = uint8_t(q[has_nibbles(F) ? nibble_column(i / 4, i % 4) : i]);
        for (int i = 0; i < kCols; i++) negated[i] = uint8_t(-bytes[i]);
        __builtin_memcpy(group->words, bytes, sizeof bytes);
        const Ints zeros = Ints{} + (has_nibbles(F) ? kCodeBias<F> * 0x01010101 : 0);  // as a panel has them
        Ints unbias = {};
        UNROLLED (i, kWords) unbias = dot(unbias, zeros, broadcast(negated + 4 * i));
        group->unbias = unbias[0];
    }
};

INLINE void add_scaled(Floats& sum, Ints dots, Floats row_scales, float token_scale) {
    sum = fused(to_floats(dots), row_scales * token_scale, sum);
}

// Nibbles are transposed before they are decoded, which halves that work.
template <Format F>
struct IntegerMath {
    using Codec = GroupCodec<F>;
    static constexpr int kChunkBlocks = 8;

    struct Panel {
        Ints words[kChunkBlocks][Codec::kWords][kPanelVectors];
        Floats scales[kChunkBlocks][kPanelVectors];
    };

    // The first `bytes` of Size, and then zeros.
    template <int Size>
    INLINE static void copy_padded(uint8_t* to, const uint8_t* from, int64_t bytes) {
        if (bytes == Size) return void(__builtin_memcpy(to, from, Size));
        __builtin_memset(to, 0, Size);
        __builtin_memcpy(to, from, size_t(bytes));
    }

    INLINE static void decode(Panel& panel, int v, const Source& source) {
        constexpr int kCols = kChunkBlocks * kGroupCols, kScaleBits = 8 * scale_bytes(F, 1);
        const Source s = source;
        const int64_t col = s.chunk.first * kGroupCols, cols = least(kCols, s.w.cols - col);
        // At real models' widths all rows map to the same set of the L1 cache, so each row is copied once,
        // whole.
        alignas(64) uint8_t codes[kLanes][code_bytes(F, kCols)], scales[kLanes][16] = {};
        for (int r = 0; r < kLanes; r++) {
            const Row row = source_row<F>(s, v * kLanes + r, col);
            copy_padded<sizeof codes[0]>(codes[r], row.codes, code_bytes(F, cols));
            copy_padded<scale_bytes(F, kCols)>(scales[r], row.scales, scale_bytes(F, cols));
        }
        Ints words[4];
        for (int64_t i = 0; i < code_bytes(F, s.chunk.count * kGroupCols) / 16; i++) {
            load_transposed(words, codes[0] + 16 * i, sizeof codes[0]);
            UNROLLED (j, 4) {
                if constexpr (has_nibbles(F)) {
                    panel.words[i][2 * j][v] = biased_codes<F>(words[j] & 0x0f0f0f0f);
                    panel.words[i][2 * j + 1][v] = biased_codes<F>(words[j] >> 4 & 0x0f0f0f0f);
                } else {
                    panel.words[i / 2][i % 2 * 4 + j][v] = words[j];
                }
            }
        }
        load_transposed(words, scales, sizeof scales[0]);
        UNROLLED (g, kChunkBlocks) {
            const Ints bits = words[g * kScaleBits / 32] >> g * kScaleBits % 32 & ((1 << kScaleBits) - 1);
            panel.scales[g][v] = Floats(shift_left(bits, F == Format::mxfp4 ? 23 : 16));
        }
    }

    template <int T>
    [[gnu::noinline]] static void multiply(TileSums& sums, const Panel& panel,
                                           const typename Codec::Inputs (*x)[kChunkBlocks], int64_t groups) {
        for (int64_t g = 0; g < groups; g++) {
            asm("" : "+m"(sums));  // or g++ keeps a second copy of them on the stack
            Ints dots[T][kPanelVectors];
            UNROLLED (t, T)
                UNROLLED (v, kPanelVectors) dots[t][v] = broadcast(&x[t][g].unbias);
            UNROLLED (i, Codec::kWords) {
                UNROLLED (t, T)
                    UNROLLED (v, kPanelVectors)
                        dots[t][v] =
                            Codec::dot(dots[t][v], panel.words[g][i][v], broadcast(x[t][g].words + i));
            }
            UNROLLED (t, T) {
                UNROLLED (v, kPanelVectors) {
                    const Ints total = has_nibbles(F) ? byte_dot_total(dots[t][v]) : dots[t][v];
                    add_scaled(sums.of[t][v], total, panel.scales[g][v], x[t][g].scale);
                }
            }
        }
    }
};

// With fewer registers the ordered kernel has smaller tiles, and falls behind sooner.
template <class Math>
constexpr MatmulKernel vector_gemm() {
    using C = typename Math::Codec;
    return {input_bytes<C>, prepare<C>, gemm<VectorMicrokernel<Math>>, {}, kRegisters};
}

}  // namespace
}  // namespace spillway
