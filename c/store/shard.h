// One file of weights, mapped, and the tensors that its header lists.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "store/guard.h"
#include "store/stamp.h"

namespace spillway {

constexpr int64_t kMaxHeaderBytes = 100'000'000;  // safetensors' own limit, and ours for GGUF
constexpr int64_t kMaxOffset = INT64_MAX / 16;    // of any size or offset in a header, so that sums fit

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

    mutable FileStamp stamp;  // from the last check that found the contents unchanged
    uint64_t sample = 0;      // sample_file, from when it was opened
    // Set only for a re-encoded file: writes it again, in place.
    std::function<Status(const Checkpoint&, const Shard&)> rebuild;
};

inline bool holds(const Shard& shard, const uint8_t* address) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shard.mapping.get()) <
           uint64_t(shard.file_bytes);
}

Status has_shrunk(const Shard& shard);

Status damaged(const Shard& shard, const std::string& why);

// For the readers of headers. The first opens and maps the file. The second sorts the tensors, checks that
// none overlaps another or the header, and raises `need_bytes` from the header's end to theirs.
Status shard_map(const std::string& path, Shard* shard);
Status order_tensors(Shard& shard);

}  // namespace spillway
