// The quants: ggml's block formats and NVFP4. They have no kernels of their own. Each has a decoder in
// quant_decoders.h, which gives codes and scales for a group of 32 columns, and a few kernels serve them all.
// Like decode.h, this is for C++, CUDA, HIP and GLSL.
#ifndef SPILLWAY_FORMAT_QUANT_LIST_H
#define SPILLWAY_FORMAT_QUANT_LIST_H

#include "format/decode.h"

// A weight is scale * (code - bias) - minimum, with a code from 0 to `top`. A group has `scales` scales, each
// for as many of its columns, and as many minimums or none. A row is whole blocks of `cols` columns.
// clang-format off
//      name     number ggml's name and id cols bytes bias top scales minimums
#define QUANTS(X)                                                   \
    X(q4_0,       8, "Q4_0",     2,  32,  18,   8,  15, 1, false)   \
    X(q5_0,       9, "Q5_0",     6,  32,  22,  16,  31, 1, false)   \
    X(q8_0,      10, "Q8_0",     8,  32,  34, 128, 255, 1, false)   \
    X(q2_k,      11, "Q2_K",    10, 256,  84,   0,   3, 2, true)    \
    X(q3_k,      12, "Q3_K",    11, 256, 110,   4,   7, 2, false)   \
    X(q4_k,      13, "Q4_K",    12, 256, 144,   0,  15, 1, true)    \
    X(q5_k,      14, "Q5_K",    13, 256, 176,   0,  31, 1, true)    \
    X(q6_k,      15, "Q6_K",    14, 256, 210,  32,  63, 2, false)   \
    X(iq1_s,     16, "IQ1_S",   19, 256,  50,   9,  18, 1, false)   \
    X(iq1_m,     17, "IQ1_M",   29, 256,  56,   9,  18, 2, false)   \
    X(iq2_xxs,   18, "IQ2_XXS", 16, 256,  66,  43,  86, 1, false)   \
    X(iq2_xs,    19, "IQ2_XS",  17, 256,  74,  43,  86, 2, false)   \
    X(iq2_s,     20, "IQ2_S",   22, 256,  82,  43,  86, 2, false)   \
    X(iq3_xxs,   21, "IQ3_XXS", 18, 256,  98,  62, 124, 1, false)   \
    X(iq3_s,     22, "IQ3_S",   21, 256, 110,  15,  30, 1, false)   \
    X(iq4_nl,    23, "IQ4_NL",  20,  32,  18, 128, 241, 1, false)   \
    X(iq4_xs,    24, "IQ4_XS",  23, 256, 136, 128, 241, 1, false)   \
    X(ggml_mxfp4, 25, "MXFP4",  39,  32,  17,  12,  24, 1, false)   \
    X(nvfp4,     26, "NVFP4",   -1,  32,  16,  12,  24, 2, false)
// clang-format on

#ifdef __cplusplus
namespace spillway {
#endif

CONST int kFirstQuant = 8, kGgmlMxfp4Number = 25, kNvfp4Number = 26;

struct QuantTraits {
    int block_cols, block_bytes;
    int bias, top;
    int scales;
    bool has_minimums;
};

// By the number of its Format.
SHARED_CONSTEXPR QuantTraits quant_traits(int format) {
#define TRAITS_OF(name, number, text, id, cols, bytes, bias, top, scales, minimums) \
    if (format == (number)) {                                                       \
        const QuantTraits traits = {cols, bytes, bias, top, scales, minimums};      \
        return traits;                                                              \
    }
    QUANTS(TRAITS_OF)
#undef TRAITS_OF
    const QuantTraits none = {1, 0, 0, 0, 0, false};
    return none;
}

#ifdef __cplusplus
}  // namespace spillway
#endif
#endif
