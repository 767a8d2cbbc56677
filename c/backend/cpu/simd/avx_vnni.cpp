#include "backend/cpu/simd/isa_avx2.h"

#include "backend/cpu/simd/gemm_fp8.h"
#include "backend/cpu/simd/quants.h"
#include "backend/cpu/simd/table.h"

namespace spillway {

constexpr QuantKernels kQuants = quant_table();

static Kernels with_vnni(Kernels kernels) {
    kernels.name = "avx-vnni";
    kernels.rounded[int(Format::mxfp4)] = kIntegerKernels<NibbleCodec<Format::mxfp4>>;
    kernels.rounded[int(Format::q8)] = kIntegerKernels<ByteCodec>;
    kernels.rounded[int(Format::q4)] = kIntegerKernels<NibbleCodec<Format::q4>>;
    kernels.quants = &kQuants;
    return with_short_gemms(kernels);
}

const Kernels& avx_vnni_kernels() {
    static const Kernels kernels = with_vnni(kAvx2Kernels);
    return kernels;
}

}  // namespace spillway
