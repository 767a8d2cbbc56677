#include "store/packing.h"

#include "store/safetensors.h"

namespace spillway {

const char* dtype_name(Format format) {
    return format == Format::f32 ? "F32" : format == Format::f16 ? "F16" : "BF16";
}

std::optional<Format> float_format(std::string_view dtype) {
    for (const Format format : {Format::bf16, Format::f16, Format::f32})
        if (dtype == dtype_name(format)) return format;
    return {};
}

std::string with_suffix(const std::string& name, std::string_view suffix) {
    constexpr std::string_view kWeight = ".weight";
    if (name.ends_with(kWeight)) return name.substr(0, name.size() - kWeight.size()).append(suffix);
    return std::string(name).append(suffix.substr(suffix.starts_with(kWeight) ? kWeight.size() : 0));
}

static Shape scales_shape(const Packing& packing, Shape shape) {
    if (packing.scales_of == ScalesOf::tensor) return {};
    int64_t &rows = shape.dims[shape.rank - 2], &cols = shape.dims[shape.rank - 1];
    rows = ceil_div(rows, packing.block_rows);
    cols = packing.scales_of == ScalesOf::rows ? 1
           : packing.format == Format::fp8     ? ceil_div(cols, kBlockSide)
                                               : scale_bytes(packing.format, cols);
    return shape;
}

std::vector<StoredPart> packed_parts(const Packing& packing, const std::string& name, const Shape& shape) {
    std::vector<StoredPart> parts;
    const auto add = [&](const char* suffix, const char* dtype, const Shape& stored) {
        parts.push_back(
            {with_suffix(name, suffix), dtype, stored, element_count(stored) * dtype_bits(dtype) / 8});
    };
    Shape codes = shape;
    codes.dims[shape.rank - 1] = code_bytes(packing.format, shape.dims[shape.rank - 1]);
    add(packing.codes_suffix, packing.codes_dtype, codes);
    if (packing.scales_suffix) add(packing.scales_suffix, packing.scales_dtype, scales_shape(packing, shape));
    if (packing.tensor_scale_suffix) add(packing.tensor_scale_suffix, "F32", {});
    return parts;
}

}  // namespace spillway
