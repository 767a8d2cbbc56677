// A model describes its tensors once, by asking a Binder for each. With a checkpoint, that finds and
// checks them; without one, it lists them, which is how synthetic checkpoints get the published layout.
// The names are the published ones, which gguf_names.h translates for GGUF.
// Problems are collected, so a model asks for everything and checks once.
#pragma once

#include <map>
#include <set>
#include <span>

#include "device/expert.h"
#include "store/packing.h"
#include "store/recode.h"

namespace spillway {

// What a synthetic tensor holds: uniform values with this mean and standard deviation.
struct Fill {
    float mean, deviation;
};

constexpr Fill kGainFill = {1, 0.1f};

struct ListedTensor {
    std::string name;
    Format format;
    Shape shape;  // in values, not bytes
    Fill fill;
    const Packing* packing = nullptr;
    int64_t ids_below = 0;               // if not 0, it is a table of int64 ids instead
    std::vector<int64_t> integers = {};  // if not empty, it is these instead
};

struct Binder {
    const Checkpoint* checkpoint = nullptr;
    std::vector<std::vector<float>> vectors = {};  // what bind_vector's results point into

    Recoding* recoding = nullptr;  // borrowed; null leaves every format as it is
    std::string (*other_name)(const std::string& name) = nullptr;  // tried for a tensor that is not there
    int64_t layers = 0;                                   // for GGUF, which numbers draft layers after them
    std::map<const Located*, int64_t> unbound_rows = {};  // of GGUF tensors that join several matrices

    int64_t bytes = 0;        // of all bound tensors, except n-gram tables
    int64_t ngram_bytes = 0;  // of n-gram tables
    int64_t small_bytes = 0;  // of RAM, for copies of vectors and scales, and tables of ids

    // Only for listing; a checkpoint's tensors are taken in whatever format they have.
    Format format = Format::bf16;
    // If set, routed experts are listed in this packing instead of the family's.
    const Packing* expert_packing = nullptr;
    std::vector<ListedTensor> listing = {};
    int64_t listed_bytes = 0;

    Status problem = {};  // the first
    int64_t missing = 0;
    std::string first_missing = {};
    std::set<int64_t> missing_layers = {};
};

inline bool is_gguf(const Binder& binder) { return binder.checkpoint && binder.checkpoint->is_gguf; }

struct Listed {                        // how a matrix is listed, and what it is for
    const Packing* packing = nullptr;  // null: the model's float format
    float deviation = 0;               // 0: 1 / sqrt(cols), so that a matmul preserves its input's magnitude
    Role role = Role::dense;
};

constexpr Listed kExact = {.role = Role::exact}, kHead = {.role = Role::vocabulary},
                 kEmbedding = {.deviation = 1, .role = Role::vocabulary};

// NAME.weight, or any Packing of NAME. Leading dimensions all count as rows.
Weight bind_matrix(Binder& binder, const std::string& name, const Shape& shape, Listed listed = {});

// Experts that are slices of two tensors, which are named in full: [count, 2 hidden, width], with each one's
// gate rows before its up rows, and [count, width, hidden].
std::vector<Expert> bind_stacked_experts(Binder& binder, const std::string& gate_up, const std::string& down,
                                         int64_t count, int64_t width, int64_t hidden, Listed listed = {});

// The same from GGUF, where gate and up may be stacks of their own. `name` is of any tensor of their layer.
std::vector<Expert> bind_gguf_experts(Binder& binder, const std::string& name, int64_t count, int64_t width,
                                      int64_t hidden);

// NAME.weight of an n-gram table, in floats or with this packing. It is never read here, nor re-encoded.
Weight bind_table(Binder& binder, const std::string& name, const Shape& shape, const Packing& packing,
                  bool is_listed_packed);

// The names of the embedding and of the output head, and whether the config ties them. As in transformers, a
// checkpoint that stores both keeps them separate even then.
struct HeadTie {
    const char *embedding, *head;
    bool is_tied;
};

Weight bind_embedding(Binder& binder, const HeadTie& tie, const Shape& shape);
Weight bind_head(Binder& binder, const HeadTie& tie, const Weight& embedding);

// A matrix under its full name, in floats unless it is from GGUF; listed in this format.
Weight bind_float_matrix(Binder& binder, const std::string& name, const Shape& shape,
                         Format listed = Format::f32);

// A table of int64, which may be unaligned. Its values are not checked here, so the caller must check each
// one that it uses.
const uint8_t* bind_ids(Binder& binder, const std::string& name, const Shape& shape, int64_t ids_below);

// A short list of int64, copied out. Unless the checkpoint has it, the result is `listed`.
std::vector<int64_t> bind_integers(Binder& binder, const std::string& name, std::vector<int64_t> listed);

// A small tensor, copied out as float32. `as_f32` lists it so, whatever the model's format.
std::span<const float> bind_vector(Binder& binder, const std::string& name, const Shape& shape, Fill fill,
                                   bool as_f32 = false);

// The gain of a norm: NAME.weight.
std::span<const float> bind_gain(Binder& binder, const std::string& name, int64_t size);

// The shape that the checkpoint gives a tensor; null if it has none, or when listing.
const Shape* stored_shape(const Binder& binder, const std::string& name);
inline bool has_tensor(const Binder& binder, const std::string& name) { return stored_shape(binder, name); }

Status binder_status(const Binder& binder);

// The tensors of a checkpoint that hold it: one, or codes and then scales.
std::vector<StoredPart> stored_parts(const ListedTensor& tensor);

// The N of "...layers.N...", or -1.
int64_t layer_of(const std::string& name);

}  // namespace spillway
