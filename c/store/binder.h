// A model describes its tensors once, by asking a Binder for each. With a checkpoint, that finds and
// checks them; without one, it lists them, which is how synthetic checkpoints get the published layout.
// Problems are collected, so a model asks for everything and checks once.
#pragma once

#include <set>
#include <span>

#include "format/weight.h"
#include "store/checkpoint.h"

namespace spillway {

// What a synthetic tensor holds: uniform values with this mean and standard deviation.
struct Fill {
    float mean, deviation;
};

constexpr Fill kGainFill = {1, 0.1f};

struct ListedTensor {
    std::string name;  // of an MXFP4 matrix: without _packed or _scale
    Format format;
    Shape shape;  // in values, not bytes
    Fill fill;
};

struct Binder {
    const Checkpoint* checkpoint = nullptr;
    std::vector<std::vector<float>> vectors = {};  // what bind_vector's results point into

    // Only for listing; a checkpoint's tensors are taken in whatever format they have.
    Format format = Format::bf16;
    std::vector<ListedTensor> listing = {};

    Status problem = {};  // the first
    int64_t missing = 0;
    std::string first_missing = {};
    std::set<int64_t> missing_layers = {};
};

struct Listed {  // how a matrix is listed
    bool mxfp4 = false;
    float deviation = 0;  // 0: one that keeps a product as large as its input
};

// NAME.weight, or NAME.weight_packed with NAME.weight_scale. Leading dimensions all count as rows.
Weight bind_matrix(Binder& binder, const std::string& name, const Shape& shape, Listed listed = {});

// A small tensor, copied out as float32. `as_f32` lists it so, whatever the model's format.
std::span<const float> bind_vector(Binder& binder, const std::string& name, const Shape& shape, Fill fill,
                                   bool as_f32 = false);

// The gain of a norm: NAME.weight.
std::span<const float> bind_gain(Binder& binder, const std::string& name, int64_t size);

// The shape that the checkpoint gives a tensor; null if it has none, or when listing.
const Shape* stored_shape(const Binder& binder, const std::string& name);

Status binder_status(const Binder& binder);

// "BF16"; for MXFP4, that of both its tensors.
const char* dtype_name(Format format);
// The shapes of the two tensors of an MXFP4 matrix.
Shape packed_shape(Shape shape);
Shape scale_shape(Shape shape);
// The N of "...layers.N...", or -1.
int64_t layer_of(const std::string& name);

}  // namespace spillway
