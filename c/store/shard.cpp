#include "store/shard.h"

#include <fcntl.h>

#include <algorithm>

namespace spillway {

int64_t element_count(const Shape& shape) {
    int64_t count = 1;
    for (int i = 0; i < shape.rank; i++) count *= shape.dims[i];
    return count;
}

std::string shape_text(const Shape& shape) {
    std::string text;
    for (int i = 0; i < shape.rank; i++) text += (i ? ", " : "") + std::to_string(shape.dims[i]);
    return "[" + text + "]";
}

Status has_shrunk(const Shard& shard) {
    return fail("%s has shrunk from its %ld bytes while in use; download it again", shard.file.path.c_str(),
                shard.file_bytes);
}

Status damaged(const Shard& shard, const std::string& why) {
    return fail("%s is damaged: %s; download it again", shard.file.path.c_str(), why.c_str());
}

Status shard_map(const std::string& path, Shard* shard) {
    TRY(file_open(path, O_RDONLY, &shard->file));
    TRY(file_size(shard->file, &shard->file_bytes));
    shard->stamp = file_stamp(shard->file);
    shard->sample = sample_file(shard->file, shard->file_bytes);
    if (shard->file_bytes == 0) return {};
    TRY(map_file(shard->file, shard->file_bytes, &shard->mapping));
    return guard_mapping(shard->mapping, &shard->guard);
}

Status order_tensors(Shard& shard) {
    std::ranges::sort(shard.tensors, {},
                      [](const StoredTensor& t) { return std::pair(t.begin_bytes, t.end_bytes); });
    for (const StoredTensor& tensor : shard.tensors) {
        if (tensor.begin_bytes < shard.need_bytes)
            return damaged(shard, strf("tensor %.200s overlaps another", tensor.name.c_str()));
        shard.need_bytes = tensor.end_bytes;
    }
    return {};
}

}  // namespace spillway
