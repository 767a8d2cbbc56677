// Where llama.cpp's converter puts the tensors that the families ask for by their published names.
#pragma once

#include <string>
#include <vector>

namespace spillway {

enum class Stored {  // what the converter did to the values
    as_is,
    negative_exp,  // it holds -exp(x)
    in_product,    // multiplied into another vector, which is the one named; so it reads as ones
    // The tensor joins the rows of several. The last two of three are of one size.
    first_rows,
    middle_rows,
    last_rows,
};

struct GgufName {
    std::string name;
    Stored stored = Stored::as_is;
};

// The tensors that may hold it, the likeliest first. Draft layers are numbered after the model's `layers`.
std::vector<GgufName> gguf_names(const std::string& name, int64_t layers);

// Whether a family may ask for this tensor, or can do without it.
bool is_known_gguf_tensor(const std::string& name);

}  // namespace spillway
