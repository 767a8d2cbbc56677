#include "store/safetensors.h"

#include <simdjson.h>

#include <algorithm>
#include <cstring>

#include "base/text_file.h"

namespace spillway {

struct Dtype {
    std::string_view name;
    int64_t bits;
};

constexpr Dtype kDtypes[] = {
    {"U8", 8},   {"BF16", 16}, {"F32", 32}, {"F16", 16},    {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8},
    {"I8", 8},   {"BOOL", 8},  {"I16", 16}, {"U16", 16},    {"I32", 32},    {"U32", 32},    {"I64", 64},
    {"U64", 64}, {"F64", 64},  {"C64", 64}, {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4},
};

constexpr int64_t kLengthBytes = 8;  // the header's length, which opens the file

int64_t dtype_bits(std::string_view dtype) { return std::ranges::find(kDtypes, dtype, &Dtype::name)->bits; }

static bool read_sizes(simdjson::dom::element entry, const char* key, Shape* sizes) {
    simdjson::dom::array list;
    if (entry[key].get(list) || list.size() > Shape::kMaxRank) return false;
    for (simdjson::dom::element item : list) {
        int64_t& size = sizes->dims[sizes->rank++];
        if (item.get(size) || size < 0 || size > kMaxOffset) return false;
    }
    return true;
}

// What is wrong with the entry, or nothing.
static std::string read_entry(simdjson::dom::element entry, int64_t data_start, StoredTensor* tensor) {
    std::string_view dtype_name;
    Shape offsets;
    if (entry["dtype"].get(dtype_name) || !read_sizes(entry, "shape", &tensor->shape) ||
        !read_sizes(entry, "data_offsets", &offsets) || offsets.rank != 2)
        return "lacks a valid dtype, shape or data_offsets";
    const Dtype* dtype = std::ranges::find(kDtypes, dtype_name, &Dtype::name);
    if (dtype == std::end(kDtypes))
        return strf("has the unknown dtype %.20s", std::string(dtype_name).c_str());
    int64_t bits = dtype->bits;
    for (int i = 0; i < tensor->shape.rank; i++)
        if (__builtin_mul_overflow(bits, tensor->shape.dims[i], &bits))
            return "has an impossibly large shape";
    const int64_t bytes = offsets.dims[1] - offsets.dims[0];
    if (bytes * 8 != bits)
        return strf("is given %ld bytes, but %s %s takes %ld", bytes, dtype->name.data(),
                    shape_text(tensor->shape).c_str(), bits / 8);
    tensor->dtype = dtype->name;
    tensor->begin_bytes = data_start + offsets.dims[0];
    tensor->end_bytes = data_start + offsets.dims[1];
    return "";
}

static Status read_header(Shard& shard, int64_t header_bytes) {
    std::string text;
    TRY(file_read_at(shard.file, kLengthBytes, header_bytes, &text));
    simdjson::dom::parser parser;
    simdjson::dom::object header;
    if (parser.parse(text).get(header)) return damaged(shard, "its header is not a JSON object");
    shard.tensors.reserve(header.size());
    for (const auto [name, entry] : header) {
        if (name == "__metadata__") continue;
        StoredTensor& tensor = shard.tensors.emplace_back();
        tensor.name = name;
        const std::string wrong = read_entry(entry, kLengthBytes + header_bytes, &tensor);
        if (!wrong.empty())
            return damaged(shard, strf("tensor %.200s %s", tensor.name.c_str(), wrong.c_str()));
    }
    return order_tensors(shard);
}

Status safetensors_open(const std::string& path, Shard* shard) {
    TRY(refuse_stand_in(path));
    TRY(shard_map(path, shard));
    shard->need_bytes = kLengthBytes;
    if (shard->file_bytes < shard->need_bytes) return {};
    std::string contents;
    TRY(file_read_at(shard->file, 0, kLengthBytes, &contents));
    uint64_t header_bytes;
    memcpy(&header_bytes, contents.data(), sizeof header_bytes);
    if (header_bytes > kMaxHeaderBytes)
        return damaged(*shard, strf("it claims a header of %lu bytes, and the limit is %s", header_bytes,
                                    human_bytes(kMaxHeaderBytes).c_str()));
    shard->need_bytes += int64_t(header_bytes);
    return shard->file_bytes < shard->need_bytes ? Status{} : read_header(*shard, int64_t(header_bytes));
}

}  // namespace spillway
