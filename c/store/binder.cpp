#include "store/binder.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "store/gguf_tensors.h"

namespace spillway {

constexpr size_t kMaxListed = 2'000'000;  // eight times Kimi K3's

constexpr std::string_view kLayersLabel = "layers.";

std::vector<StoredPart> stored_parts(const ListedTensor& t) {
    if (t.packing) return packed_parts(*t.packing, t.name, t.shape);
    if (t.ids_below || !t.integers.empty()) return {{t.name, "I64", t.shape, 8 * element_count(t.shape)}};
    return {{t.name, dtype_name(t.format), t.shape, code_bytes(t.format, element_count(t.shape))}};
}

int64_t layer_of(const std::string& name) {
    const size_t at = name.find(kLayersLabel);
    return at == std::string::npos ? -1 : strtoll(name.c_str() + at + kLayersLabel.size(), nullptr, 10);
}

static const Located* locate(const Binder& binder, const std::string& name) {
    if (!binder.checkpoint) return nullptr;
    if (is_gguf(binder)) return find_gguf_tensor(*binder.checkpoint, name, binder.layers).found;
    auto found = binder.checkpoint->by_name.find(name);
    if (found == binder.checkpoint->by_name.end() && binder.other_name)
        found = binder.checkpoint->by_name.find(binder.other_name(name));
    return found == binder.checkpoint->by_name.end() ? nullptr : &found->second;
}

const Shape* stored_shape(const Binder& binder, const std::string& name) {
    const Located* found = locate(binder, name);
    return found ? &found->tensor->shape : nullptr;
}

static void note_missing(Binder& binder, const std::string& name, int64_t layer) {
    if (binder.missing == 0) binder.first_missing = name;
    binder.missing++;
    if (layer >= 0) binder.missing_layers.insert(layer);
}

// Records the status if it is the first failure, and returns whether it is ok.
static bool note(Binder& binder, const Status& status) {
    if (binder.problem.ok()) binder.problem = status;
    return status.ok();
}

// Writers differ on whether a scale, or one for each row, has axes of size 1.
static bool fits(const Shape& stored, const Shape& wanted) {
    const bool is_column = wanted.rank == 2 && wanted.dims[1] == 1;
    if (is_column && stored == Shape{wanted.dims[0]}) return true;
    return stored == wanted || (wanted.rank == 0 && element_count(stored) == 1);
}

// The tensor, if it has this shape and one of these dtypes; else null, with the problem recorded.
static const Located* checked(Binder& binder, const std::string& name, const Shape& shape,
                              std::initializer_list<const char*> dtypes) {
    const Located* found = locate(binder, name);
    if (!found) {
        note_missing(binder, name, layer_of(name));
        return nullptr;
    }
    const StoredTensor& tensor = *found->tensor;
    if (fits(tensor.shape, shape) && std::ranges::count(dtypes, tensor.dtype) > 0) {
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
    if (found) *format = float_format(found->tensor->dtype).value_or(*format);
    return found;
}

// Empty if there is a problem, or only a header.
static std::string read_small(Binder& binder, const Located* found) {
    if (!found || !binder.problem.ok() || binder.checkpoint->has_headers_only) return {};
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

static Weight unbound(Format format, const Shape& shape, const Packing* packing = nullptr) {
    const int64_t cols = shape.dims[shape.rank - 1];
    return {.format = format,
            .rows = element_count(shape) / cols,
            .cols = cols,
            .has_row_scales = packing && packing->scales_of == ScalesOf::rows};
}

static GgufTensor find_in_gguf(Binder& binder, const std::string& name) {
    GgufTensor tensor = find_gguf_tensor(*binder.checkpoint, name, binder.layers);
    if (!tensor.found) note_missing(binder, tensor.name, name.starts_with("mtp.") ? -1 : layer_of(name));
    return tensor;
}

static Weight bind_gguf_matrix(Binder& binder, const std::string& name, const Shape& shape) {
    const GgufTensor tensor = find_in_gguf(binder, name);
    Weight w = unbound(Format::f32, shape);
    if (!tensor.found || !note(binder, gguf_matrix(tensor, shape, &w))) return w;
    binder.bytes += weight_bytes(w);
    const int64_t stored_rows = element_count(tensor.found->tensor->shape) / w.cols;
    if (w.rows < stored_rows)
        binder.unbound_rows.try_emplace(tensor.found, stored_rows).first->second -= w.rows;
    return w;
}

static std::span<const float> bind_gguf_vector(Binder& binder, const std::string& name, const Shape& shape) {
    const GgufTensor tensor = find_in_gguf(binder, name);
    Weight row;
    if (!tensor.found || !note(binder, gguf_vector(tensor, shape, &row))) return {};
    if (tensor.stored != Stored::in_product) binder.bytes += weight_bytes(row);
    return widened(binder, tensor.found, [&](const uint8_t* bytes, int64_t i) {
        row.codes = bytes;
        return published_value(weight_at(row, 0, i), tensor.stored);
    });
}

// GGUF stores a table of ids as int32, so it is copied out as int64.
static const uint8_t* bind_gguf_ids(Binder& binder, const std::string& name, const Shape& shape) {
    const GgufTensor tensor = find_in_gguf(binder, name);
    if (!tensor.found || !note(binder, check_gguf_ids(tensor, shape))) return nullptr;
    binder.bytes += element_count(shape) * int64_t(sizeof(int32_t));
    const std::string bytes = read_small(binder, tensor.found);
    if (bytes.empty()) return mapped(tensor.found);
    float* words = binder.vectors.emplace_back(2 * element_count(shape)).data();
    for (int64_t i = 0; i < element_count(shape); i++) {
        int32_t stored;
        memcpy(&stored, bytes.data() + i * sizeof stored, sizeof stored);
        const int64_t id = stored;
        memcpy(words + 2 * i, &id, sizeof id);
    }
    return reinterpret_cast<const uint8_t*>(words);
}

// Adds a tensor to the listing. The Weight gets a unique fake address, which must not be read.
static Weight list(Binder& binder, ListedTensor tensor) {
    Weight w = unbound(tensor.format, tensor.shape, tensor.packing);
    Arena addresses = {.used_bytes = binder.listed_bytes};
    w.codes = take_bytes(addresses, code_bytes(w));
    w.scales = take_bytes(addresses, scale_bytes(w));
    binder.listed_bytes = addresses.used_bytes;
    if (tensor.fill.deviation == 0) tensor.fill.deviation = 1 / std::sqrt(float(w.cols));
    for (const StoredPart& part : stored_parts(tensor)) binder.bytes += part.bytes;
    if (binder.listing.size() < kMaxListed)
        binder.listing.push_back(std::move(tensor));
    else {
        if (binder.missing == 0) binder.problem = fail("the config calls for over %zu tensors", kMaxListed);
        binder.missing++;
    }
    return w;
}

// The packing whose codes and scales both match the checkpoint. Failing that, the closest one, so that the
// error names the scales. A ".weight_packed" tensor is recognised by its name alone.
static const Packing* stored_packing(const Binder& binder, const std::string& name, const Shape& shape) {
    const Located* packed = locate(binder, with_suffix(name, kPackedMxfp4.codes_suffix));
    const Located* codes = packed ? packed : locate(binder, name);
    const Packing* nearest = nullptr;
    int best_fit = -1;
    for (const Packing& packing : kPackings) {
        const bool is_packed = std::string_view(packing.codes_suffix) == kPackedMxfp4.codes_suffix;
        if (!codes || is_packed != bool(packed) || (!packed && codes->tensor->dtype != packing.codes_dtype))
            continue;
        const StoredPart wanted = packed_parts(packing, name, shape)[1];
        const Located* scales = locate(binder, wanted.name);
        const bool has_dtype = scales && scales->tensor->dtype == wanted.dtype;
        const bool has_shape = scales && fits(scales->tensor->shape, wanted.shape);
        if (has_dtype && has_shape) return &packing;
        const int fit = (scales != nullptr) + has_dtype + has_shape;
        if (fit <= best_fit) continue;
        best_fit = fit;
        nearest = &packing;
    }
    return nearest;
}

Weight bind_float_matrix(Binder& binder, const std::string& name, const Shape& shape, Format listed) {
    if (!binder.checkpoint) return list(binder, {name, listed, shape, {}});
    if (is_gguf(binder)) return bind_gguf_matrix(binder, name, shape);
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

// One float32 for each block, or for each row of one.
static const uint8_t* fp8_scales(Binder& binder, const Located* found, ScalesOf scales_of, const Weight& w) {
    const std::string stored = read_small(binder, found);
    if (stored.empty()) return nullptr;
    const auto* bytes = reinterpret_cast<const uint8_t*>(stored.data());
    const std::optional<Format> format = float_format(found->tensor->dtype);
    std::vector<float>& scales = binder.vectors.emplace_back(scale_bytes(w) / sizeof(float));
    const int64_t repeats = scales_of == ScalesOf::tensor ? std::ssize(scales)
                            : scales_of == ScalesOf::rows ? ceil_div(w.cols, kBlockSide)
                                                          : 1;
    for (int64_t i = 0; i < std::ssize(scales) / repeats; i++)
        std::fill_n(&scales[i * repeats], repeats,
                    format ? weight_at({*format, bytes}, 0, i) : e8m0(bytes[i]));
    return reinterpret_cast<const uint8_t*>(scales.data());
}

// Scales that are stored in another layout than Weight's are converted to it, so the kernels need only one.
static const uint8_t* bind_scales(Binder& binder, const Located* found, const Packing& packing,
                                  const Weight& w) {
    if (w.format != Format::fp8)
        return packing.block_rows == 1 ? mapped(found) : scales_by_row(binder, found, w, packing.block_rows);
    const bool is_as_wanted =
        packing.scales_of == ScalesOf::blocks && float_format(packing.scales_dtype) == Format::f32;
    return is_as_wanted ? mapped(found) : fp8_scales(binder, found, packing.scales_of, w);
}

static float tensor_scale(Binder& binder, const Located* found, bool divides) {
    const std::string bytes = read_small(binder, found);
    if (bytes.empty()) return 1;
    const float stored = float_at(reinterpret_cast<const uint8_t*>(bytes.data())),
                scale = divides ? 1 / stored : stored;
    if (!std::isfinite(scale))
        note(binder, damaged(*found->shard, strf("%s is %g", found->tensor->name.c_str(), stored)));
    return scale;
}

// `name` is in full. Without a packing it is in floats.
static Weight bind_packed(Binder& binder, const std::string& name, const Shape& shape, const Packing* packing,
                          float deviation) {
    if (!binder.checkpoint)
        return list(binder,
                    {name, packing ? packing->format : binder.format, shape, {0, deviation}, packing});
    if (!packing) return bind_float_matrix(binder, name, shape);
    Weight w = unbound(packing->format, shape, packing);
    std::vector<const Located*> found;
    for (const StoredPart& part : packed_parts(*packing, name, shape))
        found.push_back(checked(binder, part.name, part.shape, {part.dtype}));
    w.codes = mapped(found[0]);
    if (packing->scales_suffix) w.scales = bind_scales(binder, found[1], *packing, w);
    if (packing->tensor_scale_suffix)
        w.tensor_scale = tensor_scale(binder, found[2], packing->tensor_scale_divides);
    return w;
}

static Status check_packing(const Binder& binder, const std::string& name, const Shape& shape,
                            const Packing& packing, int64_t slice_rows) {
    const int64_t cols = shape.dims[shape.rank - 1];
    if (slice_rows % packing.block_rows != 0)
        return fail(
            "%s stacks matrices of %ld rows, which its blocks of %ld rows do not divide; that is not "
            "supported",
            name.c_str(), slice_rows, packing.block_rows);
    if (cols % block_cols(packing.format) != 0)
        return fail("%s has %ld columns; its format is supported only for multiples of %ld", name.c_str(),
                    cols, block_cols(packing.format));
    if (packing.format == Format::nvfp4 && locate(binder, with_suffix(name, ".pre_quant_scale")))
        return fail("%s has a pre_quant_scale for its inputs (AWQ), which is not supported", name.c_str());
    return {};
}

static const Packing* packing_of(const Binder& binder, const std::string& name, const Shape& shape,
                                 Listed listed, int64_t slice_rows) {
    if (!binder.checkpoint)
        return listed.role == Role::expert && binder.expert_packing ? binder.expert_packing : listed.packing;
    const bool may_be_packed = !is_gguf(binder) && (shape.rank == 2 || slice_rows > 0);
    return may_be_packed ? stored_packing(binder, name, shape) : nullptr;
}

// `name` is in full. The matrix will be cut into slices of `slice_rows`, or not at all if that is 0.
static Weight bind_weight(Binder& binder, const std::string& name, const Shape& shape, Listed listed,
                          int64_t slice_rows) {
    const Packing* packing = packing_of(binder, name, shape, listed, slice_rows);
    if (packing) note(binder, check_packing(binder, name, shape, *packing, slice_rows));
    const int64_t earlier_bytes = binder.bytes;
    Weight w = bind_packed(binder, name, shape, packing, listed.deviation);
    if (packing && (packing->block_rows > 1 || packing->scales_of != ScalesOf::blocks))
        binder.small_bytes += scale_bytes(w);
    if (!binder.recoding || !binder.problem.ok() || binder.missing > 0) return w;
    const Format stored = w.format;
    if (binder.checkpoint)
        binder.problem = recode(*binder.recoding, *binder.checkpoint, with_suffix(name, ""), listed.role, &w);
    else
        w.format = recoded_format(binder.recoding->formats, listed.role, w);
    if (w.format != stored) binder.bytes = earlier_bytes + weight_bytes(w);
    return w;
}

Weight bind_matrix(Binder& binder, const std::string& name, const Shape& shape, Listed listed) {
    return bind_weight(binder, name + ".weight", shape, listed, 0);
}

// Without `up`, each expert's up rows follow its gate rows in `gate`.
static std::vector<Expert> bind_stacks(Binder& binder, const std::string& gate, const std::string& up,
                                       const std::string& down, int64_t count, int64_t width, int64_t hidden,
                                       Listed listed) {
    listed.role = Role::expert;
    const int64_t rows = up.empty() ? 2 * hidden : hidden;
    const Weight gates = bind_weight(binder, gate, {count, rows, width}, listed, hidden);
    const Weight ups = up.empty() ? gates : bind_weight(binder, up, {count, rows, width}, listed, hidden);
    const Weight downs = bind_weight(binder, down, {count, width, hidden}, listed, width);
    std::vector<Expert> experts;
    for (int64_t e = 0; e < count && binder.problem.ok() && binder.missing == 0; e++)
        experts.push_back({weight_rows(gates, e * rows, hidden),
                           weight_rows(ups, (e + 1) * rows - hidden, hidden),
                           weight_rows(downs, e * width, width)});
    return experts;
}

std::vector<Expert> bind_stacked_experts(Binder& binder, const std::string& gate_up, const std::string& down,
                                         int64_t count, int64_t width, int64_t hidden, Listed listed) {
    if (is_gguf(binder)) return bind_gguf_experts(binder, down, count, width, hidden);
    return bind_stacks(binder, gate_up, "", down, count, width, hidden, listed);
}

std::vector<Expert> bind_gguf_experts(Binder& binder, const std::string& name, int64_t count, int64_t width,
                                      int64_t hidden) {
    const std::string prefix =
        name.substr(0, name.find('.', name.find(kLayersLabel) + kLayersLabel.size())) + ".experts.";
    const bool is_fused = has_tensor(binder, prefix + "gate_up");
    return bind_stacks(binder, prefix + (is_fused ? "gate_up" : "gate"), is_fused ? "" : prefix + "up",
                       prefix + "down", count, width, hidden, {});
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
    return is_gguf(binder) ? bind_gguf_ids(binder, name, shape)
                           : mapped(checked(binder, name, shape, {"I64"}));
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
    if (is_gguf(binder)) return bind_gguf_vector(binder, name, shape);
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

static Status check_joined_tensors(const Binder& binder) {
    for (const auto& [found, rows] : binder.unbound_rows)
        if (rows != 0)
            return fail("%s holds %s as %s, which is not the sum of the parts that its metadata calls for",
                        found->shard->file.path.c_str(), found->tensor->name.c_str(),
                        shape_text(found->tensor->shape).c_str());
    return {};
}

Status binder_status(const Binder& binder) {
    TRY(binder.problem);
    if (binder.missing == 0) return check_joined_tensors(binder);
    const std::string layers =
        binder.missing_layers.empty() ? "" : " (in layers " + ranges_text(binder.missing_layers) + ")";
    if (is_gguf(binder))
        return fail("%s lacks tensors that its metadata calls for%s, starting with %s",
                    binder.checkpoint->folder.c_str(), layers.c_str(), binder.first_missing.c_str());
    return fail("the shards in %s lack tensors that its config.json calls for%s, starting with %s",
                binder.checkpoint->folder.c_str(), layers.c_str(), binder.first_missing.c_str());
}

}  // namespace spillway
