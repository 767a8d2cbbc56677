// Finding in a GGUF checkpoint what a family asks for by its published name.
#pragma once

#include "store/checkpoint.h"
#include "store/gguf_names.h"

namespace spillway {

struct GgufTensor {
    const Located* found;  // null if it is missing
    std::string name;      // that it has in GGUF, or would most likely have
    Stored stored;
};

GgufTensor find_gguf_tensor(const Checkpoint& checkpoint, const std::string& name, int64_t layers);

// The matrix of this shape that the tensor is, or has among its rows. The converter adds and drops axes of
// size 1, so only the columns and the count of rows must agree; and of a vector, only the count of values.
Status gguf_matrix(const GgufTensor& tensor, const Shape& shape, Weight* w);
Status gguf_vector(const GgufTensor& tensor, const Shape& shape, Weight* row);
Status check_gguf_ids(const GgufTensor& tensor, const Shape& shape);  // int32

// Undoes what the converter did to a vector's value.
float published_value(float value, Stored stored);

}  // namespace spillway
