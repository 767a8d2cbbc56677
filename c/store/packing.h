// The ways in which safetensors checkpoints store a quantised matrix NAME.weight: as codes, scales, and for
// NVFP4 one more scale of it all. Where a matrix is named without ".weight", the suffixes lose it too.
#pragma once

#include <optional>

#include "format/weight.h"
#include "store/shard.h"

namespace spillway {

enum class ScalesOf { blocks, rows, tensor };  // the last two are for FP8 only

struct Packing {
    Format format;
    const char *codes_suffix, *codes_dtype, *scales_suffix, *scales_dtype;
    int64_t block_rows = format == Format::fp8 ? kBlockSide : 1;  // that share a stored scale
    ScalesOf scales_of = ScalesOf::blocks;
    const char* tensor_scale_suffix = nullptr;  // it is F32
    bool tensor_scale_divides = false;
};

inline constexpr Packing kPackedMxfp4 = {Format::mxfp4, ".weight_packed", "U8", ".weight_scale", "U8"};
inline constexpr Packing kScaledMxfp4 = {Format::mxfp4, ".weight", "I8", ".scale", "F8_E8M0"};
// A weight_scale_inv multiplies, despite its name.
inline constexpr Packing kScaleInvFp8 = {Format::fp8, ".weight", "F8_E4M3", ".weight_scale_inv", "F32"};
inline constexpr Packing kBf16ScaleInvFp8 = {Format::fp8, ".weight", "F8_E4M3", ".weight_scale_inv", "BF16"};
inline constexpr Packing kWeightScaleFp8 = {Format::fp8, ".weight", "F8_E4M3", ".weight_scale", "F32"};
inline constexpr Packing kBf16WeightScaleFp8 = {Format::fp8, ".weight", "F8_E4M3", ".weight_scale", "BF16"};
inline constexpr Packing kScaledFp8 = {Format::fp8, ".weight", "F8_E4M3", ".scale", "F8_E8M0"};
inline constexpr Packing kFloatScaledFp8 = {Format::fp8, ".weight", "F8_E4M3", ".scale", "F32"};
inline constexpr Packing kWeightScaleMxfp8 = {Format::mxfp8, ".weight", "F8_E4M3", ".weight_scale", "U8"};
inline constexpr Packing kScaledMxfp8 = {Format::mxfp8, ".weight", "F8_E4M3", ".scale", "F8_E8M0"};
inline constexpr Packing kBlockMxfp8 = {Format::mxfp8, ".weight", "F8_E4M3", ".scale", "F8_E8M0", kGroupCols};
// For n-gram tables only.
inline constexpr Packing kUnscaledFp8 = {Format::fp8, ".weight", "F8_E4M3", nullptr, nullptr};

// ModelOpt's, and that of compressed-tensors.
inline constexpr Packing kNvfp4 = {Format::nvfp4,    ".weight",        "U8", ".weight_scale", "F8_E4M3", 1,
                                   ScalesOf::blocks, ".weight_scale_2"};
inline constexpr Packing kPackedNvfp4 = {
    Format::nvfp4,    ".weight_packed",       "U8", ".weight_scale", "F8_E4M3", 1,
    ScalesOf::blocks, ".weight_global_scale", true};

constexpr Packing unblocked_fp8(const char* scales_dtype, ScalesOf scales_of) {
    return {Format::fp8, ".weight", "F8_E4M3", ".weight_scale", scales_dtype, 1, scales_of};
}

inline constexpr Packing kRowFp8 = unblocked_fp8("F32", ScalesOf::rows);

// Every packing that a checkpoint's matrix is tried against. If several match equally badly, the first is
// reported.
inline constexpr Packing kPackings[] = {kPackedMxfp4,
                                        kPackedNvfp4,
                                        kScaledMxfp4,
                                        kNvfp4,
                                        kScaleInvFp8,
                                        kBf16ScaleInvFp8,
                                        kScaledFp8,
                                        kFloatScaledFp8,
                                        kWeightScaleFp8,
                                        kBf16WeightScaleFp8,
                                        kWeightScaleMxfp8,
                                        kBlockMxfp8,
                                        kScaledMxfp8,
                                        kRowFp8,
                                        unblocked_fp8("BF16", ScalesOf::rows),
                                        unblocked_fp8("F16", ScalesOf::rows),
                                        unblocked_fp8("F32", ScalesOf::tensor),
                                        unblocked_fp8("BF16", ScalesOf::tensor),
                                        unblocked_fp8("F16", ScalesOf::tensor)};

struct StoredPart {
    std::string name;
    const char* dtype;
    Shape shape;
    int64_t bytes;
};

// The tensors that store a matrix: its codes, and then any scales. `name` is the matrix's full name.
std::vector<StoredPart> packed_parts(const Packing& packing, const std::string& name, const Shape& shape);
std::string with_suffix(const std::string& name, std::string_view suffix);

// Between the float formats and their dtypes, such as "BF16".
const char* dtype_name(Format format);
std::optional<Format> float_format(std::string_view dtype);

}  // namespace spillway
