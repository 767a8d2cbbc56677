#include "store/gguf_tensors.h"

#include <cmath>

#include "store/gguf.h"

namespace spillway {

GgufTensor find_gguf_tensor(const Checkpoint& checkpoint, const std::string& name, int64_t layers) {
    const std::vector<GgufName> names = gguf_names(name, layers);
    for (const auto& [gguf, stored] : names)
        if (const auto found = checkpoint.by_name.find(gguf); found != checkpoint.by_name.end())
            return {&found->second, gguf, stored};
    return {nullptr, names.empty() ? name : names[0].name, Stored::as_is};
}

static Status mismatch(const GgufTensor& tensor, const char* wanted, const Shape& shape) {
    const StoredTensor& stored = *tensor.found->tensor;
    return fail("%s holds %s as %s %s, but its metadata calls for %s %s",
                tensor.found->shard->file.path.c_str(), tensor.name.c_str(), stored.dtype.data(),
                shape_text(stored.shape).c_str(), wanted, shape_text(shape).c_str());
}

// The whole tensor as a matrix; one with no rows if the tensor holds integers.
static Weight whole_matrix(const Located& found) {
    const StoredTensor& stored = *found.tensor;
    const std::optional<Format> format = gguf_format(stored.dtype);
    if (!format) return {};
    const int64_t cols = stored.shape.dims[stored.shape.rank - 1];
    return {*format, found.shard->mapping.get() + stored.begin_bytes, nullptr,
            element_count(stored.shape) / cols, cols};
}

Status gguf_matrix(const GgufTensor& tensor, const Shape& shape, Weight* w) {
    const Weight whole = whole_matrix(*tensor.found);
    const int64_t cols = shape.dims[shape.rank - 1], rows = element_count(shape) / cols;
    const int64_t first = tensor.stored == Stored::last_rows     ? whole.rows - rows
                          : tensor.stored == Stored::middle_rows ? whole.rows - 2 * rows
                                                                 : 0;
    const bool is_part = tensor.stored != Stored::as_is;
    if (whole.cols != cols || first < 0 || (is_part ? whole.rows <= rows : whole.rows != rows))
        return mismatch(tensor, is_part ? "a part of" : "weights of", shape);
    *w = weight_rows(whole, first, rows);
    return {};
}

Status gguf_vector(const GgufTensor& tensor, const Shape& shape, Weight* row) {
    const Weight whole = whole_matrix(*tensor.found);
    if (whole.rows * whole.cols != element_count(shape)) return mismatch(tensor, "weights of", shape);
    *row = {whole.format, whole.codes, nullptr, 1, element_count(shape)};
    return {};
}

Status check_gguf_ids(const GgufTensor& tensor, const Shape& shape) {
    const StoredTensor& stored = *tensor.found->tensor;
    return stored.dtype == "I32" && stored.shape == shape ? Status{} : mismatch(tensor, "I32", shape);
}

float published_value(float value, Stored stored) {
    return stored == Stored::in_product ? 1 : stored == Stored::negative_exp ? std::log(-value) : value;
}

}  // namespace spillway
