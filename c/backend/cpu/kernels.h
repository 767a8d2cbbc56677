// The single-threaded inner loops of the CPU backend. They are written once, in simd/, and compiled for
// each instruction set; this table is all that such a build exports.
#pragma once

#include <cstdint>

#include "device/arithmetic.h"

namespace spillway {

// y[t, o] = sum over i of input t [i] * w[o, i].
// The order of a sum depends on w.cols alone: not on the tokens, the rows or how they are split.
struct MatmulArgs {
    float* y;
    int64_t y_stride;
    Weight w;
    const uint8_t* inputs;  // prepared rows, 64-byte aligned
    int64_t input_stride_bytes;
    const int32_t* picks;  // token t is prepared row picks[t]; null for row t
    int64_t tokens;
};

// One weight format in one arithmetic.
struct MatmulKernel {
    int64_t (*input_bytes)(int64_t cols);  // a multiple of 64
    void (*prepare)(uint8_t* input, const float* x, int64_t cols);
    void (*multiply)(const MatmulArgs&);
    Arithmetic arithmetic;
    // The token count from which a GEMM beats the ordered kernel; 0 for others.
    int64_t break_even_tokens = 0;
};

struct MatmulKernels {
    MatmulKernel ordered;  // adds in the order of its `arithmetic`, which a GPU can reproduce
    MatmulKernel gemm;     // for long spans: it adds in another order, and is faster with many tokens
};

struct QuantKernels {
    MatmulKernels exact;  // one for all quants
    MatmulKernels rounded[kFormats - kFirstQuant];
};

constexpr int64_t kMaxGemmTokens = 256;  // in one call

// y[t, :cols] = keep[t] * y[t, :cols] + sum over i of a[t, i] * w[i, :cols], summed in the order of i.
struct TransposedMatmulArgs {
    float* y;
    int64_t y_stride;
    const float* keep;  // null: y is overwritten
    const float* a;
    int64_t a_token_stride, a_row_stride;
    int64_t tokens;
    Weight w;
    int64_t cols;
};

struct ValueRange {
    float low, high;
    bool is_finite;
};

constexpr int64_t kMassBlock = 2048;

struct Kernels {
    const char* name;
    MatmulKernels exact[kFirstQuant];    // inputs stay float32
    MatmulKernels rounded[kFirstQuant];  // inputs are rounded where that is faster
    const QuantKernels* quants;
    void (*transposed_matmul)(const TransposedMatmulArgs&);
    float (*dot)(const float* a, const float* b, int64_t n);
    float (*max)(const float* x, int64_t n);
    float (*exp)(float* x, int64_t n, float shift);  // x = exp(x - shift); returns the sum
    void (*sigmoid)(float* x, int64_t n);
    void (*gate)(float* y, const float* gate, int64_t n);  // y *= sigmoid(gate); y may be gate
    void (*activate)(float* gate, const float* up, int64_t n, const Activation& activation);  // in place
    void (*to_f16)(uint8_t* y, const float* x, int64_t n);
    uint32_t (*stream_read)(const uint8_t* memory, int64_t bytes);

    // The sampler's, as device/sample.h defines them. `weigh` and `keep_between` may work in place.
    ValueRange (*range)(const float* x, int64_t n);
    void (*forbid)(float* logits, const uint32_t* allowed, int64_t n);
    void (*weigh)(float* weights, const float* logits, int64_t n, float best, float scale);
    int64_t (*mass)(const float* weights, int64_t n, float threshold);  // of up to kMassBlock
    int64_t (*keep_between)(float* kept, const float* x, int64_t n, float low, float high);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512Bf16Kernels, kNeonKernels;

// Each is one of the tables above, with some matmuls replaced. Call it only on a processor that supports it.
const Kernels& amx_kernels();
const Kernels& avx_vnni_kernels();
const Kernels& i8mm_kernels();

}  // namespace spillway
