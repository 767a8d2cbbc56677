#include "store/binder.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace spillway {

constexpr size_t kMaxListed = 2'000'000;  // eight times Kimi K3's

const char* dtype_name(Format format) {
    return format == Format::f32 ? "F32" : format == Format::f16 ? "F16" : "BF16";
}

constexpr std::string_view kWeightSuffix = ".weight";

static std::string with_suffix(const std::string& name, std::string_view suffix) {
    if (name.ends_with(kWeightSuffix))
        return name.substr(0, name.size() - kWeightSuffix.size()).append(suffix);
    return std::string(name).append(
        suffix.substr(suffix.starts_with(kWeightSuffix) ? kWeightSuffix.size() : 0));
}

static Shape codes_shape(const Packing& packing, Shape shape) {
    shape.dims[shape.rank - 1] = code_bytes(packing.format, shape.dims[shape.rank - 1]);
    return shape;
}

static Shape scales_shape(const Packing& packing, Shape shape) {
    int64_t &rows = shape.dims[shape.rank - 2], &cols = shape.dims[shape.rank - 1];
    rows = ceil_div(rows, packing.block_rows);
    cols = ceil_div(cols, packing.format == Format::fp8 ? kBlockSide : kGroupCols);
    return shape;
}

static bool has_integers(const ListedTensor& t) { return t.ids_below || !t.integers.empty(); }

static int64_t stored_value_bytes(const ListedTensor& t) {
    if (has_integers(t)) return 8 * element_count(t.shape);
    return t.packing ? element_count(codes_shape(*t.packing, t.shape))
                     : code_bytes(t.format, element_count(t.shape));
}

static int64_t stored_scale_bytes(const ListedTensor& t) {
    if (!t.packing || !t.packing->scales_suffix) return 0;
    const std::string_view dtype = t.packing->scales_dtype;
    return element_count(scales_shape(*t.packing, t.shape)) * (dtype == "F32" ? 4 : dtype == "BF16" ? 2 : 1);
}

std::vector<StoredPart> stored_parts(const ListedTensor& t) {
    if (!t.packing)
        return {{t.name, has_integers(t) ? "I64" : dtype_name(t.format), t.shape, stored_value_bytes(t)}};
    const Packing& p = *t.packing;
    const StoredPart codes = {with_suffix(t.name, p.codes_suffix), p.codes_dtype, codes_shape(p, t.shape),
                              stored_value_bytes(t)};
    if (!p.scales_suffix) return {codes};
    return {codes,
            {with_suffix(t.name, p.scales_suffix), p.scales_dtype, scales_shape(p, t.shape),
             stored_scale_bytes(t)}};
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

// Empty if there is a problem.
static std::string read_small(Binder& binder, const Located* found) {
    if (!found || !binder.problem.ok()) return {};
    const StoredTensor& tensor = *found->tensor;
    std::string bytes;
    binder.problem =
        file_read_at(found->shard->file, tensor.begin_bytes, tensor.end_bytes - tensor.begin_bytes, &bytes);
    return binder.problem.ok() ? bytes : "";
}

// Reads a small tensor and keeps value(its bytes, i) for each element.
template <class Value>
static std::span<const float> widened(Binder& binder, const Located* found, const Value& value) {
    const std::string bytes = read_small(binder, found);
    if (bytes.empty()) return {};
    std::vector<float>& values = binder.vectors.emplace_back(element_count(found->tensor->shape));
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
    binder.bytes += stored_value_bytes(tensor) + stored_scale_bytes(tensor);
    if (binder.listing.size() < kMaxListed)
        binder.listing.push_back(std::move(tensor));
    else {
        if (binder.missing == 0) binder.problem = fail("the config calls for over %zu tensors", kMaxListed);
        binder.missing++;
    }
    return w;
}

// The packing that both tensors fit; else the one that comes nearest, so that the scales get the blame.
static const Packing* stored_packing(const Binder& binder, const std::string& name, const Shape& shape) {
    if (locate(binder, with_suffix(name, kPackedMxfp4.codes_suffix))) return &kPackedMxfp4;
    const Located* codes = locate(binder, name);
    const Packing* nearest = nullptr;
    int best_fit = -1;
    for (const Packing* packing :
         {&kScaledMxfp4, &kScaleInvFp8, &kBf16ScaleInvFp8, &kScaledFp8, &kFloatScaledFp8, &kWeightScaleFp8,
          &kWeightScaleMxfp8, &kBlockMxfp8, &kScaledMxfp8}) {
        if (!codes || codes->tensor->dtype != packing->codes_dtype) continue;
        const Located* scales = locate(binder, with_suffix(name, packing->scales_suffix));
        const bool has_dtype = scales && scales->tensor->dtype == packing->scales_dtype;
        const bool has_shape = scales && scales->tensor->shape == scales_shape(*packing, shape);
        if (has_dtype && has_shape) return packing;
        const int fit = (scales != nullptr) + has_dtype + has_shape;
        if (fit <= best_fit) continue;
        best_fit = fit;
        nearest = packing;
    }
    return nearest;
}

Weight bind_float_matrix(Binder& binder, const std::string& name, const Shape& shape, Format listed) {
    if (!binder.checkpoint) return list(binder, {name, listed, shape, {}});
    Weight w = unbound(Format::f32, shape);
    w.codes = mapped(checked_floats(binder, name, shape, &w.format));
    return w;
}

// Each row gets a copy of its block's scales.
static const uint8_t* scales_by_row(Binder& binder, const Located* found, const Weight& w,
                                    int64_t block_rows) {
    const std::string blocks = read_small(binder, found);
    if (blocks.empty()) return nullptr;
    const int64_t row_bytes = scale_bytes(w.format, w.cols);
    auto* scales = reinterpret_cast<uint8_t*>(
        binder.vectors.emplace_back(ceil_div(scale_bytes(w), sizeof(float))).data());
    for (int64_t row = 0; row < w.rows; row++)
        std::copy_n(blocks.data() + row / block_rows * row_bytes, row_bytes, scales + row * row_bytes);
    return scales;
}

// The scales of blocks are few enough to copy, and the kernels then know one kind for each format.
static const uint8_t* bind_scales(Binder& binder, const Located* found, const Packing& packing,
                                  const Weight& w) {
    const bool is_bf16 = std::string_view(packing.scales_dtype) == "BF16";
    if (packing.block_rows == 1 || std::string_view(packing.scales_dtype) == "F32") return mapped(found);
    if (w.format == Format::mxfp8) return scales_by_row(binder, found, w, packing.block_rows);
    const auto value = [&](const uint8_t* bytes, int64_t i) {
        return is_bf16 ? bf16_at(bytes + 2 * i) : e8m0(bytes[i]);
    };
    return reinterpret_cast<const uint8_t*>(widened(binder, found, value).data());
}

// `name` is in full. Without a packing it is in floats.
static Weight bind_packed(Binder& binder, const std::string& name, const Shape& shape, const Packing* packing,
                          float deviation) {
    if (!binder.checkpoint)
        return list(binder,
                    {name, packing ? packing->format : binder.format, shape, {0, deviation}, packing});
    if (!packing) return bind_float_matrix(binder, name, shape);
    Weight w = unbound(packing->format, shape);
    w.codes = mapped(checked(binder, with_suffix(name, packing->codes_suffix), codes_shape(*packing, shape),
                             {packing->codes_dtype}));
    if (!packing->scales_suffix) return w;
    const Located* scales = checked(binder, with_suffix(name, packing->scales_suffix),
                                    scales_shape(*packing, shape), {packing->scales_dtype});
    w.scales = bind_scales(binder, scales, *packing, w);
    return w;
}

// `name` is in full. The matrix will be cut into slices of `slice_rows`, or not at all if that is 0.
static Weight bind_weight(Binder& binder, const std::string& name, const Shape& shape, Listed listed,
                          int64_t slice_rows) {
    const bool may_be_packed = shape.rank == 2 || slice_rows > 0;
    const Packing* packing = !binder.checkpoint ? listed.packing
                             : may_be_packed    ? stored_packing(binder, name, shape)
                                                : nullptr;
    if (packing && slice_rows % packing->block_rows != 0 && binder.problem.ok())
        binder.problem = fail(
            "%s stacks matrices of %ld rows, which its blocks of %ld rows do not divide; that is not "
            "supported",
            name.c_str(), slice_rows, packing->block_rows);
    Weight w = bind_packed(binder, name, shape, packing, listed.deviation);
    if (packing && packing->block_rows > 1) binder.small_bytes += scale_bytes(w);
    if (!binder.recoding || !binder.problem.ok() || binder.missing > 0) return w;
    binder.bytes -= weight_bytes(w);
    if (binder.checkpoint)
        binder.problem = recode(*binder.recoding, *binder.checkpoint, with_suffix(name, ""), listed.role, &w);
    else
        w.format = recoded_format(binder.recoding->formats, listed.role, w);
    binder.bytes += weight_bytes(w);
    return w;
}

Weight bind_matrix(Binder& binder, const std::string& name, const Shape& shape, Listed listed) {
    return bind_weight(binder, name + ".weight", shape, listed, 0);
}

std::vector<Expert> bind_stacked_experts(Binder& binder, const std::string& gate_up, const std::string& down,
                                         int64_t count, int64_t width, int64_t hidden, Listed listed) {
    listed.role = Role::expert;
    const Weight in = bind_weight(binder, gate_up, {count, 2 * hidden, width}, listed, hidden);
    const Weight out = bind_weight(binder, down, {count, width, hidden}, listed, width);
    std::vector<Expert> experts;
    for (int64_t e = 0; e < count && binder.problem.ok() && binder.missing == 0; e++)
        experts.push_back({weight_rows(in, 2 * e * hidden, hidden),
                           weight_rows(in, (2 * e + 1) * hidden, hidden),
                           weight_rows(out, e * width, width)});
    return experts;
}

Weight bind_table(Binder& binder, const std::string& name, const Shape& shape, const Packing& packing,
                  bool is_listed_packed) {
    const Located* codes = locate(binder, name + ".weight");
    const bool is_packed = codes ? codes->tensor->dtype == packing.codes_dtype : is_listed_packed;
    const int64_t bytes = binder.bytes;
    const Weight w = bind_packed(binder, name + ".weight", shape, is_packed ? &packing : nullptr, 1);
    binder.ngram_bytes += binder.bytes - bytes;
    binder.bytes = bytes;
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

std::vector<int64_t> bind_integers(Binder& binder, const std::string& name, std::vector<int64_t> listed) {
    const Shape shape = {std::ssize(listed)};
    if (!binder.checkpoint) {
        list(binder, {name, Format::f32, shape, {}, nullptr, 0, listed});
        return listed;
    }
    const std::string bytes = read_small(binder, checked(binder, name, shape, {"I64"}));
    memcpy(listed.data(), bytes.data(), bytes.size());
    return listed;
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
