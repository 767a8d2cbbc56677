// The names of formats in GGUF files, and made-up quants for tests and benchmarks.
#pragma once

#include "format/weight.h"

namespace spillway {

struct GgmlType {
    Format format;
    int id;  // -1 for NVFP4, which is read from safetensors only
    const char* name;
};

#define TYPE_OF(name, number, text, id, ...) {Format::name, id, text},
constexpr GgmlType kQuantTypes[] = {QUANTS(TYPE_OF)};
#undef TYPE_OF

// `memory` has weight_bytes of random bits. This sets their scales, so that the weights have about the given
// deviation.
Weight scale_random_quant(Format format, int64_t rows, int64_t cols, float deviation, uint8_t* memory);

}  // namespace spillway
