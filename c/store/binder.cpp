#include "store/binder.h"

#include <algorithm>
#include <cmath>

namespace spillway {

constexpr size_t kMaxListed = 2'000'000;  // eight times Kimi K3's

const char* dtype_name(Format format) {
    return format == Format::f32 ? "F32" : format == Format::f16 ? "F16" : "BF16";
}

Shape codes_shape(Format format, Shape shape) {
    shape.dims[shape.rank - 1] = code_bytes(format, shape.dims[shape.rank - 1]);
    return shape;
}

Shape scales_shape(Format format, Shape shape) {
    int64_t &rows = shape.dims[shape.rank - 2], &cols = shape.dims[shape.rank - 1];
    if (format == Format::fp8) rows = ceil_div(rows, kBlockSide);
    cols = ceil_div(cols, format == Format::fp8 ? kBlockSide : kGroupCols);
    return shape;
}

int64_t layer_of(const std::string& name) {
    constexpr std::string_view kLabel = "layers.";
    const size_t at = name.find(kLabel);
    return at == std::string::npos ? -1 : strtoll(name.c_str() + at + kLabel.size(), nullptr, 10);
}

static const Located* locate(const Binder& binder, const std::string& name) {
    if (!binder.checkpoint) return nullptr;
    auto found = binder.checkpoint->by_name.find(name);
    if (found == binder.checkpoint->by_name.end() && binder.other_name)
        found = binder.checkpoint->by_name.find(binder.other_name(name));
    return found == binder.checkpoint->by_name.end() ? nullptr : &found->second;
}

const Shape* stored_shape(const Binder& binder, const std::string& name) {
    const Located* found = locate(binder, name);
    return found ? &found->tensor->shape : nullptr;
}

// The tensor, if it has this shape and one of these dtypes; else null, with the problem recorded.
static const Located* checked(Binder& binder, const std::string& name, const Shape& shape,
                              std::initializer_list<const char*> dtypes) {
    const Located* found = locate(binder, name);
    if (!found) {
        if (binder.missing == 0) binder.first_missing = name;
        binder.missing++;
        if (layer_of(name) >= 0) binder.missing_layers.insert(layer_of(name));
        return nullptr;
    }
    const StoredTensor& tensor = *found->tensor;
    if (tensor.shape == shape && std::ranges::count(dtypes, tensor.dtype) > 0) {
        binder.bytes += tensor.end_bytes - tensor.begin_bytes;
        return found;
    }
    std::string wanted;
    for (const char* dtype : dtypes) wanted.append(wanted.empty() ? "" : " or ").append(dtype);
    if (binder.problem.ok())
        binder.problem = fail("%s holds %s as %s %s, but config.json calls for %s %s",
                              found->shard->file.path.c_str(), name.c_str(), tensor.dtype.data(),
                              shape_text(tensor.shape).c_str(), wanted.c_str(), shape_text(shape).c_str());
    return nullptr;
}

static const uint8_t* mapped(const Located* found) {
    return found ? found->shard->mapping.get() + found->tensor->begin_bytes : nullptr;
}

static const Located* checked_floats(Binder& binder, const std::string& name, const Shape& shape,
                                     Format* format) {
    const Located* found = checked(binder, name, shape, {"BF16", "F16", "F32"});
    for (const Format candidate : {Format::bf16, Format::f16, Format::f32})
        if (found && found->tensor->dtype == dtype_name(candidate)) *format = candidate;
    return found;
}

// Reads a small tensor and keeps value(its bytes, i) for each element.
template <class Value>
static std::span<const float> widened(Binder& binder, const Located* found, const Value& value) {
    if (!found || !binder.problem.ok()) return {};
    const StoredTensor& tensor = *found->tensor;
    std::string bytes;
    binder.problem =
        file_read_at(found->shard->file, tensor.begin_bytes, tensor.end_bytes - tensor.begin_bytes, &bytes);
    std::vector<float>& values = binder.vectors.emplace_back(element_count(tensor.shape));
    for (int64_t i = 0; i < std::ssize(values); i++)
        values[i] = value(reinterpret_cast<const uint8_t*>(bytes.data()), i);
    return values;
}

static Weight unbound(Format format, const Shape& shape) {
    const int64_t cols = shape.dims[shape.rank - 1];
    return {format, nullptr, nullptr, element_count(shape) / cols, cols};
}

// Its address tells it from other matrices, and must not be read.
static Weight list(Binder& binder, ListedTensor tensor) {
    Weight w = unbound(tensor.format, tensor.shape);
    Arena addresses = {.used_bytes = binder.listed_bytes};
    w.codes = take_bytes(addresses, code_bytes(w));
    w.scales = take_bytes(addresses, scale_bytes(w));
    binder.listed_bytes = addresses.used_bytes;
    if (tensor.fill.deviation == 0) tensor.fill.deviation = 1 / std::sqrt(float(w.cols));
    binder.bytes += tensor.ids_below ? 8 * element_count(tensor.shape) : weight_bytes(w);
    if (binder.listing.size() < kMaxListed)
        binder.listing.push_back(std::move(tensor));
    else {
        if (binder.missing == 0) binder.problem = fail("the config calls for over %zu tensors", kMaxListed);
        binder.missing++;
    }
    return w;
}

// The packing that both tensors fit; else one that the codes fit, so that the scales get the blame.
static const Packing* stored_packing(const Binder& binder, const std::string& name) {
    if (locate(binder, name + kPackedMxfp4.codes_suffix)) return &kPackedMxfp4;
    const Located* codes = locate(binder, name + ".weight");
    const Packing* likeliest = nullptr;
    for (const Packing* packing : {&kScaledMxfp4, &kScaleInvFp8, &kScaledFp8, &kFloatScaledFp8}) {
        if (!codes || codes->tensor->dtype != packing->codes_dtype) continue;
        const Located* scales = locate(binder, name + packing->scales_suffix);
        if (scales && scales->tensor->dtype == packing->scales_dtype) return packing;
        if (scales || !likeliest) likeliest = packing;
    }
    return likeliest;
}

Weight bind_float_matrix(Binder& binder, const std::string& name, const Shape& shape) {
    if (!binder.checkpoint) return list(binder, {name, Format::f32, shape, {}});
    Weight w = unbound(Format::f32, shape);
    w.codes = mapped(checked_floats(binder, name, shape, &w.format));
    return w;
}

static Weight bind_stored(Binder& binder, const std::string& name, const Shape& shape, Listed listed) {
    if (!binder.checkpoint) {
        if (!listed.packing)
            return list(binder, {name + ".weight", binder.format, shape, {0, listed.deviation}});
        return list(binder, {name, listed.packing->format, shape, {0, listed.deviation}, listed.packing});
    }
    const Packing* packing = shape.rank == 2 ? stored_packing(binder, name) : nullptr;
    if (!packing) return bind_float_matrix(binder, name + ".weight", shape);
    Weight w = unbound(packing->format, shape);
    w.codes = mapped(
        checked(binder, name + packing->codes_suffix, codes_shape(w.format, shape), {packing->codes_dtype}));
    const Located* scales = checked(binder, name + packing->scales_suffix, scales_shape(w.format, shape),
                                    {packing->scales_dtype});
    const auto power_of_two = [](const uint8_t* bytes, int64_t i) { return e8m0(bytes[i]); };
    // One FP8 scale in 16,384 weights is few enough to copy, and the kernels then know one kind.
    w.scales = packing == &kScaledFp8
                   ? reinterpret_cast<const uint8_t*>(widened(binder, scales, power_of_two).data())
                   : mapped(scales);
    return w;
}

Weight bind_matrix(Binder& binder, const std::string& name, const Shape& shape, Listed listed) {
    Weight w = bind_stored(binder, name, shape, listed);
    if (w.format == Format::fp8) binder.small_bytes += scale_bytes(w);
    if (!binder.recoding || !binder.problem.ok() || binder.missing > 0) return w;
    binder.bytes -= weight_bytes(w);
    if (binder.checkpoint)
        binder.problem = recode(*binder.recoding, *binder.checkpoint, name, listed.role, &w);
    else
        w.format = recoded_format(binder.recoding->formats, listed.role, w);
    binder.bytes += weight_bytes(w);
    return w;
}

static bool has_matrix(const Binder& binder, const std::string& name) {
    return locate(binder, name + ".weight") || locate(binder, name + kPackedMxfp4.codes_suffix);
}

Weight bind_embedding(Binder& binder, const HeadTie& tie, const Shape& shape) {
    const bool is_stored_as_head =
        tie.is_tied && !has_matrix(binder, tie.embedding) && has_matrix(binder, tie.head);
    return bind_matrix(binder, is_stored_as_head ? tie.head : tie.embedding, shape,
                       tie.is_tied ? kHead : kEmbedding);
}

Weight bind_head(Binder& binder, const HeadTie& tie, const Weight& embedding) {
    if (tie.is_tied && !(has_matrix(binder, tie.embedding) && has_matrix(binder, tie.head))) return embedding;
    return bind_matrix(binder, tie.head, {embedding.rows, embedding.cols}, kHead);
}

const uint8_t* bind_ids(Binder& binder, const std::string& name, const Shape& shape, int64_t ids_below) {
    binder.small_bytes += element_count(shape) * int64_t(sizeof(int64_t));
    if (!binder.checkpoint) return list(binder, {name, Format::f32, shape, {}, nullptr, ids_below}).codes;
    return mapped(checked(binder, name, shape, {"I64"}));
}

std::span<const float> bind_vector(Binder& binder, const std::string& name, const Shape& shape, Fill fill,
                                   bool as_f32) {
    Format format = as_f32 ? Format::f32 : binder.format;
    binder.small_bytes += code_bytes(Format::f32, element_count(shape));
    if (!binder.checkpoint) {
        list(binder, {name, format, shape, fill});
        return {};
    }
    const Located* found = checked_floats(binder, name, shape, &format);
    return widened(binder, found, [&](const uint8_t* bytes, int64_t i) {
        return weight_at({format, bytes}, 0, i);
    });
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
