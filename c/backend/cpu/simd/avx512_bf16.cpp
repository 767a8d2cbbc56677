#include "backend/cpu/simd/isa_avx512.h"

#include "backend/cpu/simd/table.h"

namespace spillway {
namespace {

// BF16 against inputs rounded to BF16: two products a lane in one instruction.
struct Bf16PairCodec {
    static constexpr Format kFormat = Format::bf16;
    static constexpr int kCols = 2 * kLanes;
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
            UNROLLED (r, R) sums[r][t] = _mm512_dpbf16_ps(sums[r][t], __m512bh(w[r]), __m512bh(*x[t]));
    }
};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels = kernel_table<Bf16PairCodec>("avx512-bf16");

}  // namespace spillway
