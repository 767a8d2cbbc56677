// The names of formats in GGUF files, and made-up quants for tests and benchmarks.
#pragma once

#include <optional>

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

// Of a quant, F32, F16 or BF16; nothing for any other type.
std::optional<Format> format_of_ggml_type(int64_t id);

// `memory` has weight_bytes of random bits. This sets their scales, so that the weights have about the given
// deviation.
Weight scale_random_quant(Format format, int64_t rows, int64_t cols, float deviation, uint8_t* memory);

}  // namespace spillway
