#include "store/binder.h"

#include <cmath>

namespace spillway {

const char* dtype_name(Format format) {
    constexpr const char* kNames[kFormats] = {"F32", "F16", "BF16", "U8"};
    return kNames[int(format)];
}

Shape packed_shape(Shape shape) {
    shape.dims[shape.rank - 1] = code_bytes(Format::mxfp4, shape.dims[shape.rank - 1]);
    return shape;
}

Shape scale_shape(Shape shape) {
    shape.dims[shape.rank - 1] = scale_bytes(Format::mxfp4, shape.dims[shape.rank - 1]);
    return shape;
}

int64_t layer_of(const std::string& name) {
    constexpr std::string_view kLabel = "layers.";
    const size_t at = name.find(kLabel);
    return at == std::string::npos ? -1 : strtoll(name.c_str() + at + kLabel.size(), nullptr, 10);
}

static const Located* locate(const Binder& binder, const std::string& name) {
    if (!binder.checkpoint) return nullptr;
    const auto found = binder.checkpoint->by_name.find(name);
    return found == binder.checkpoint->by_name.end() ? nullptr : &found->second;
}

const Shape* stored_shape(const Binder& binder, const std::string& name) {
    const Located* found = locate(binder, name);
    return found ? &found->tensor->shape : nullptr;
}

// The tensor's bytes, if it has this shape and one of these formats; else null, with the problem recorded.
static const uint8_t* checked(Binder& binder, const std::string& name, const Shape& shape,
                              std::initializer_list<Format> formats, Format* format) {
    const Located* found = locate(binder, name);
    if (!found) {
        if (binder.missing++ == 0) binder.first_missing = name;
        if (layer_of(name) >= 0) binder.missing_layers.insert(layer_of(name));
        return nullptr;
    }
    const StoredTensor& tensor = *found->tensor;
    for (const Format allowed : formats) {
        if (tensor.dtype != dtype_name(allowed) || tensor.shape != shape) continue;
        *format = allowed;
        return found->shard->mapping.get() + tensor.begin_bytes;
    }
    std::string dtypes;
    for (const Format allowed : formats)
        dtypes += (dtypes.empty() ? "" : " or ") + std::string(dtype_name(allowed));
    if (binder.problem.ok())
        binder.problem = fail("%s holds %s as %s %s, but config.json calls for %s %s",
                              found->shard->file.path.c_str(), name.c_str(), tensor.dtype.data(),
                              shape_text(tensor.shape).c_str(), dtypes.c_str(), shape_text(shape).c_str());
    return nullptr;
}

static const uint8_t* checked_floats(Binder& binder, const std::string& name, const Shape& shape,
                                     Format* format) {
    return checked(binder, name, shape, {Format::bf16, Format::f16, Format::f32}, format);
}

Weight bind_matrix(Binder& binder, const std::string& name, const Shape& shape, Listed listed) {
    const std::string base = name + ".weight";
    Weight w = {.cols = shape.dims[shape.rank - 1]};
    w.rows = element_count(shape) / w.cols;
    if (!binder.checkpoint) {
        w.format = listed.mxfp4 ? Format::mxfp4 : binder.format;
        const float deviation = listed.deviation > 0 ? listed.deviation : 1 / std::sqrt(float(w.cols));
        binder.listing.push_back({base, w.format, shape, {0, deviation}});
    } else if (const std::string packed = base + "_packed"; locate(binder, packed)) {
        w.codes = checked(binder, packed, packed_shape(shape), {Format::mxfp4}, &w.format);
        w.scales = checked(binder, base + "_scale", scale_shape(shape), {Format::mxfp4}, &w.format);
    } else {
        w.codes = checked_floats(binder, base, shape, &w.format);
    }
    return w;
}

std::span<const float> bind_vector(Binder& binder, const std::string& name, const Shape& shape, Fill fill,
                                   bool as_f32) {
    if (!binder.checkpoint) {
        binder.listing.push_back({name, as_f32 ? Format::f32 : binder.format, shape, fill});
        return {};
    }
    Weight w = {.rows = 1, .cols = element_count(shape)};
    const uint8_t* mapped = checked_floats(binder, name, shape, &w.format);
    if (!mapped || !binder.problem.ok()) return {};
    const Shard& shard = *locate(binder, name)->shard;
    std::string bytes;
    binder.problem = file_read_at(shard.file, mapped - shard.mapping.get(), weight_bytes(w), &bytes);
    w.codes = reinterpret_cast<const uint8_t*>(bytes.data());
    std::vector<float>& values = binder.vectors.emplace_back(w.cols);
    for (int64_t i = 0; i < w.cols; i++) values[i] = weight_at(w, 0, i);
    return values;
}

std::span<const float> bind_gain(Binder& binder, const std::string& name, int64_t size) {
    return bind_vector(binder, name + ".weight", {size}, kGainFill);
}

// "1, 4-7"
static std::string ranges_text(const std::set<int64_t>& numbers) {
    std::string text;
    for (const int64_t n : numbers) {
        if (!numbers.contains(n - 1))
            text += strf("%s%ld", text.empty() ? "" : ", ", n);
        else if (!numbers.contains(n + 1))
            text += strf("-%ld", n);
    }
    return text;
}

Status binder_status(const Binder& binder) {
    if (!binder.problem.ok() || binder.missing == 0) return binder.problem;
    const std::string layers =
        binder.missing_layers.empty() ? "" : " (in layers " + ranges_text(binder.missing_layers) + ")";
    return fail("the shards in %s lack tensors that its config.json calls for%s, starting with %s",
                binder.checkpoint->folder.c_str(), layers.c_str(), binder.first_missing.c_str());
}

}  // namespace spillway
