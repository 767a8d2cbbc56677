// One safetensors file: mapped, with every entry of its header checked against the file.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "store/guard.h"
#include "store/stamp.h"

namespace spillway {

constexpr int64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

struct Shape {
    static constexpr int kMaxRank = 8;
    std::array<int64_t, kMaxRank> dims = {};
    int rank = 0;

    Shape() = default;
    Shape(std::initializer_list<int64_t> list) {
        for (const int64_t dim : list) dims[rank++] = dim;
    }
    bool operator==(const Shape&) const = default;
};

int64_t element_count(const Shape& shape);
std::string shape_text(const Shape& shape);  // "[2, 3]"

struct StoredTensor {
    std::string name;
    std::string_view dtype;  // as the format spells it: "BF16"
    Shape shape;
    int64_t begin_bytes, end_bytes;  // within the file
};

struct Checkpoint;

struct Shard {
    File file;  // for headers and small tensors: a fault in the mapping would read megabytes around each
    Mapping mapping;
    Guard guard;
    int64_t file_bytes = 0;
    int64_t need_bytes = 0;  // what the header implies; more than file_bytes if the file is cut short
    std::vector<StoredTensor> tensors;

    mutable FileStamp stamp;  // when its contents were last found to be those that it was opened with
    uint64_t sample = 0;
    // Of a file that we derived from other shards: writes it again, in place.
    std::function<Status(const Checkpoint&, const Shard&)> rebuild;
};

inline bool holds(const Shard& shard, const uint8_t* address) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shard.mapping.get()) <
           uint64_t(shard.file_bytes);
}

Status has_shrunk(const Shard& shard);

// A file that is merely short is no failure here, so that the caller can name all such files at once.
Status shard_open(const std::string& path, Shard* shard);

}  // namespace spillway
