// The GEMM's microkernel for AMX, on top of the primitives of isa_amx.h. Every format becomes BF16 without
// rounding. The weights are the left operand, which is read by rows as they lie; only the inputs are
// transposed.
#pragma once

#include "backend/cpu/simd/codecs_bf16.h"
#include "backend/cpu/simd/gemm.h"

namespace spillway {
namespace {

using Bf16s = uint16_t __attribute__((vector_size(64)));

template <class ValueOf>
constexpr Bf16s each_bf16(const ValueOf& value_of) {
    return [&]<int... I>(std::integer_sequence<int, I...>) { return Bf16s{uint16_t(value_of(I))...}; }
    (std::make_integer_sequence<int, 32>{});
}

// The given columns of 32 inputs, rounded to BF16.
INLINE Ints pick_inputs(const float* x, Bf16s columns) {
    Ints rounded;
    Bf16PairCodec::encode(&rounded, x);
    return Ints(_mm512_permutexvar_epi16(__m512i(columns), __m512i(rounded)));
}

// The BF16 bits of e2m1(code) * e8m0(scale), but 0 for a denormal, which is how AMX would read it.
constexpr uint16_t mxfp4_as_bf16(int code, int scale) {
    constexpr int kInfinity = 0x7f80, kNaN = 0x7fc0, kLeastNormal = 0x80;
    if (code % 8 == 0) return scale == 255 ? kNaN : 0;
    const int unscaled = __builtin_bit_cast(int, 0.5f * float(e2m1_doubled(code % 8))) >> 16;
    const int bits = scale == 255 ? kInfinity : scale == 0 ? 0 : unscaled + (scale - 127) * kLeastNormal;
    return uint16_t(code / 8 << 15 | (bits < kLeastNormal ? 0 : least(bits, kInfinity)));
}

// A group of MXFP4 is one lookup, in the table of its scale.
struct Mxfp4PairCodec {
    static constexpr Format kFormat = Format::mxfp4;
    static constexpr int kCols = kGroupCols;

    // Value 8 q + i is column 4 i + q.
    using Weights = Ints;
    using Inputs = Ints;

    struct alignas(64) Tables {
        uint16_t values[256][16];
    };
    static constexpr Tables kTables = [] {
        Tables tables = {};
        for (int i = 0; i < 256 * 16; i++) tables.values[i / 16][i % 16] = mxfp4_as_bf16(i % 16, i / 16);
        return tables;
    }();

    // The lookup reads five bits of each index, so the table is there twice.
    INLINE static Weights decode(Row row) {
        const Ints codes = repeat_lane_bytes(row.codes) >> (lane_numbers() & ~3);
        const __m512i table = _mm512_broadcast_i64x4(load<__m256i>(kTables.values[*row.scales]));
        return Ints(_mm512_permutexvar_epi16(__m512i(codes), table));
    }

    INLINE static void encode(Inputs* block, const float* x) {
        constexpr Bf16s kColumns = each_bf16([](int i) { return i % 8 * 4 + i / 8; });
        *block = pick_inputs(x, kColumns);
    }
};

// A weight of F16, q8 or q4 has up to 16 significant bits. It is the sum of two BF16 values, which meet the
// same input.
template <Format F>
struct SplitPairCodec {
    static constexpr Format kFormat = F;
    static constexpr int kCols = 2 * kLanes;

    // Each lane has the two halves of one weight, or one input twice.
    struct Weights {
        Ints part[2];
    };
    using Inputs = Weights;

    INLINE static Ints split(Floats whole) {
        const Ints high = Ints(whole) & ~0xffff;
        return high | Ints(Bits(whole - Floats(high)) >> 16);
    }

    // For q4, the sixteen levels are split first, and then looked up for the even columns and for the odd
    // ones.
    INLINE static Weights decode(Row row) {
        if constexpr (F == Format::q4) {
            Floats unscaled = {};
            UNROLLED (code, kLanes) unscaled[code] = float(q4_level(code));
            const auto levels = __m512i(split(unscaled * bf16_at(row.scales)));
            const Ints codes = widen_i8(row.codes);
            return {{Ints(_mm512_permutexvar_epi32(__m512i(codes), levels)),
                     Ints(_mm512_permutexvar_epi32(__m512i(codes >> 4), levels))}};
        }
        return {{split(load_weights<F>(row)), split(load_weights<F>(from_column<F>(row, kLanes)))}};
    }

    INLINE static void encode(Inputs* block, const float* x) {
        constexpr Bf16s kFirst = each_bf16([](int i) { return F == Format::q4 ? i / 2 * 2 : i / 2; });
        block->part[0] = pick_inputs(x, kFirst);
        block->part[1] = pick_inputs(x, kFirst + uint16_t(F == Format::q4 ? 1 : kLanes));
    }
};

// Registers 0 to 3 hold the sums of 32 rows by 32 tokens, 4 and 5 the rows, and 6 and 7 the tokens.
template <class C>
struct AmxMicrokernel {
    using Codec = C;
    static constexpr int kBlockVectors = sizeof(typename C::Inputs) / 64, kChunkVectors = 8;
    static constexpr int kPanelRows = 32, kChunkBlocks = kChunkVectors / kBlockVectors;
    static constexpr int kTileTokens = 32, kTokenMultiple = kLanes;

    struct Panel {
        typename C::Weights rows[kPanelRows][kChunkBlocks];
    };
    struct Inputs {  // a lane for each token
        Ints words[2][kChunkVectors * kLanes];
    };
    struct Sums {  // likewise
        Floats of[2][kPanelRows];
    };

    static void decode(Panel& panel, const Source& source) {
        decode_rows<C>(panel.rows, 0, kPanelRows, source);
    }

    static void pack(Inputs& inputs, const MatmulArgs& p, Range tile, Range chunk) {
        for (int64_t half = 0; half * kLanes < tile.count; half++) {
            typename C::Inputs tokens[kLanes][kChunkBlocks];
            for (int t = 0; t < kLanes; t++) {
                const auto* x =
                    input_of<C>(p, tile.first + least(half * kLanes + t, tile.count - 1)) + chunk.first;
                UNROLLED (b, kChunkBlocks) tokens[t][b] = x[least(b, chunk.count - 1)];
            }
            for (int64_t i = 0; i < chunk.count * kBlockVectors * kLanes; i += 4)
                load_transposed(inputs.words[half] + i, reinterpret_cast<const int32_t*>(tokens) + i,
                                sizeof tokens[0]);
        }
    }

    // visit.operator()<Tile>(its sums) for each register of sums that is in use.
    template <bool Both, class Visit>
    INLINE static void for_sums(Sums& sums, const Visit& visit) {
        visit.template operator()<0>(sums.of[0]);
        visit.template operator()<1>(sums.of[0] + kLanes);
        if (!Both) return;
        visit.template operator()<2>(sums.of[1]);
        visit.template operator()<3>(sums.of[1] + kLanes);
    }

    template <bool Both>
    INLINE static void multiply_block(const Panel& panel, const Inputs& inputs, int64_t block) {
        UNROLLED (v, kBlockVectors) {
            const int64_t word = (block * kBlockVectors + v) * kLanes;
            tile_load<4>(reinterpret_cast<const Ints*>(&panel.rows[0][block]) + v, sizeof panel.rows[0]);
            tile_load<6>(inputs.words[0] + word, sizeof(Ints));
            tile_dot<0, 4, 6>();
            tile_load<5>(reinterpret_cast<const Ints*>(&panel.rows[kLanes][block]) + v, sizeof panel.rows[0]);
            tile_dot<1, 5, 6>();
            if (Both) {
                tile_load<7>(inputs.words[1] + word, sizeof(Ints));
                tile_dot<2, 4, 7>();
                tile_dot<3, 5, 7>();
            }
        }
    }

    // Both: the tile has more than 16 tokens.
    template <bool Both = true>
    INLINE static void multiply(Sums& sums, const Panel& panel, const Inputs& inputs, int64_t tokens,
                                int64_t blocks) {
        if constexpr (Both)
            if (tokens <= kLanes) return multiply<false>(sums, panel, inputs, tokens, blocks);
        const auto save = []<int Tile>(Floats* rows) { tile_store<Tile>(rows, sizeof(Floats)); };
        if constexpr (kScalesBlocks<C>) {
            for (int64_t b = 0; b < blocks; b++) {
                Sums dots;
                for_sums<Both>(dots, []<int Tile>(Floats*) { tile_zero<Tile>(); });
                multiply_block<Both>(panel, inputs, b);
                for_sums<Both>(dots, save);
                UNROLLED (r, kPanelRows)
                    UNROLLED (half, 1 + Both)
                        sums.of[half][r] = fused(dots.of[half][r], panel.rows[r][b].scale, sums.of[half][r]);
            }
        } else {
            for_sums<Both>(sums, []<int Tile>(Floats* rows) { tile_load<Tile>(rows, sizeof(Floats)); });
            for (int64_t b = 0; b < blocks; b++) multiply_block<Both>(panel, inputs, b);
            for_sums<Both>(sums, save);
        }
    }

    static void store(float* y, int64_t y_stride, const Sums& sums, int64_t tokens, int64_t rows) {
        for (int64_t first = 0; first < tokens; first += 4) {
            for (int64_t row = 0; row < rows; row += kLanes) {
                Ints four[4];
                load_transposed(
                    four, reinterpret_cast<const float*>(&sums.of[first / kLanes][row]) + first % kLanes,
                    sizeof(Floats));
                UNROLLED (t, 4)
                    if (first + t < tokens)
                        spillway::store(y + (first + t) * y_stride + row, Floats(four[t]), rows - row);
            }
        }
    }
};

template <class C>
void amx_gemm(const MatmulArgs& p) {
    tiles_begin();
    gemm<AmxMicrokernel<C>>(p);
    tiles_end();
}

template <class C>
constexpr MatmulKernel amx_kernel(int64_t break_even_tokens) {
    return {input_bytes<C>, prepare<C>, amx_gemm<C>, {}, break_even_tokens};
}

// F32 weights keep their float32 inputs, which AMX cannot multiply.
inline Kernels with_amx(Kernels kernels) {
    kernels.name = "amx";
    kernels.rounded[int(Format::bf16)].gemm = amx_kernel<Bf16PairCodec>(4);
    kernels.rounded[int(Format::fp8)].gemm = amx_kernel<Fp8PairCodec<Format::fp8>>(4);
    kernels.rounded[int(Format::mxfp8)].gemm = amx_kernel<Mxfp8PairCodec>(6);
    kernels.rounded[int(Format::mxfp4)].gemm = amx_kernel<Mxfp4PairCodec>(6);
    kernels.rounded[int(Format::f16)].gemm = amx_kernel<SplitPairCodec<Format::f16>>(6);
    kernels.rounded[int(Format::q8)].gemm = amx_kernel<SplitPairCodec<Format::q8>>(24);
    kernels.rounded[int(Format::q4)].gemm = amx_kernel<SplitPairCodec<Format::q4>>(48);
    return kernels;
}

}  // namespace
}  // namespace spillway
