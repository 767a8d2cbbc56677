#include "backend/cpu/simd/isa_neon.h"

#include "backend/cpu/simd/gemm_vectors.h"

namespace spillway {
namespace {

// One instruction multiplies eight bytes of two tokens by eight bytes of two rows.
template <Format F>
struct MatrixMath {
    using Codec = GroupCodec<F>;
    using Panel = typename IntegerMath<F>::Panel;
    static constexpr int kChunkBlocks = IntegerMath<F>::kChunkBlocks;

    // Of each two words of four rows, the first vector gets rows 0 and 1, and the second the others.
    INLINE static void decode(Panel& panel, int v, const Source& source) {
        IntegerMath<F>::decode(panel, v, source);
        for (int64_t g = 0; g < source.chunk.count; g++) {
            UNROLLED (i, Codec::kWords / 2) {
                Ints &first = panel.words[g][2 * i][v], &second = panel.words[g][2 * i + 1][v];
                const Ints low = zip_low(first, second);
                second = zip_high(first, second);
                first = low;
            }
        }
    }

    // Adds a group to the sums of tokens a and b, which may be one.
    INLINE static void multiply_pair(TileSums& sums, const Panel& panel,
                                     const typename Codec::Inputs (*x)[kChunkBlocks], int a, int b,
                                     int64_t g) {
        const int32_t a_unbias = x[a][g].unbias, b_unbias = x[b][g].unbias;
        Ints dots[kPanelVectors][2];
        UNROLLED (i, 2 * kPanelVectors) dots[i / 2][i % 2] = Ints{a_unbias, a_unbias, b_unbias, b_unbias};
        UNROLLED (step, Codec::kWords / 2) {
            const auto tokens = int8x16_t(
                vcombine_s32(vld1_s32(x[a][g].words + 2 * step), vld1_s32(x[b][g].words + 2 * step)));
            UNROLLED (v, kPanelVectors)
                UNROLLED (half, 2)
                    dots[v][half] =
                        vmmlaq_s32(dots[v][half], tokens, int8x16_t(panel.words[g][2 * step + half][v]));
        }
        UNROLLED (v, kPanelVectors) {
            add_scaled(sums.of[a][v], __builtin_shufflevector(dots[v][0], dots[v][1], 0, 1, 4, 5),
                       panel.scales[g][v], x[a][g].scale);
            if (b != a)
                add_scaled(sums.of[b][v], __builtin_shufflevector(dots[v][0], dots[v][1], 2, 3, 6, 7),
                           panel.scales[g][v], x[b][g].scale);
        }
    }

    template <int T>
    static void multiply(TileSums& sums, const Panel& panel, const typename Codec::Inputs (*x)[kChunkBlocks],
                         int64_t groups) {
        constexpr int kPairs = pieces(T, 2);
        for (int64_t g = 0; g < groups; g++)
            UNROLLED (pair, kPairs)
                multiply_pair(sums, panel, x, 2 * pair, int(least(2 * pair + 1, T - 1)), g);
    }
};

Kernels with_i8mm(Kernels kernels) {
    kernels.name = "neon-i8mm";
    kernels.rounded[int(Format::mxfp4)].gemm = vector_gemm<MatrixMath<Format::mxfp4>>();
    kernels.rounded[int(Format::q8)].gemm = vector_gemm<MatrixMath<Format::q8>>();
    kernels.rounded[int(Format::q4)].gemm = vector_gemm<MatrixMath<Format::q4>>();
    return kernels;
}

}  // namespace

const Kernels& i8mm_kernels() {
    static const Kernels kernels = with_i8mm(kNeonKernels);
    return kernels;
}

}  // namespace spillway
