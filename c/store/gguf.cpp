// The container, as ggml's docs/gguf.md defines it. All is little-endian:
//   "GGUF", version, tensor count, key count
//   each key: name, type, value
//   each tensor: name, rank, sizes from the fastest up, type, offset within the data
//   padding to general.alignment, and then the data
#include "store/gguf.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/text_file.h"
#include "format/quants.h"

namespace spillway {

namespace {

struct TensorType {
    uint32_t id;
    std::string_view name;
    std::optional<Format> format = {};
};

enum class ValueType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

// After the first failure every read gives zeros, so a caller reads on and checks once.
struct Cursor {
    Shard& shard;
    int64_t at_bytes = 0;
    std::string window = {};  // of the file
    int64_t window_start = 0;
    int64_t values = 0;
    bool is_cut = false;  // the file has ended
    Status status = {};
};

}  // namespace

// Those that are read: the floats, tables of ids, and ggml's quants.
constexpr auto kTensorTypes = [] {
    std::array<TensorType, 3 + std::size(kQuantTypes)> types = {
        {{0, "F32", Format::f32}, {1, "F16", Format::f16}, {30, "BF16", Format::bf16}, {26, "I32"}}};
    for (size_t i = 4; const GgmlType& type : kQuantTypes)
        if (type.id >= 0) types[i++] = {uint32_t(type.id), type.name, type.format};
    return types;
}();

// Known only to be refused by name. Those from 133 on are ik_llama.cpp's.
constexpr TensorType kOtherTypes[] = {
    {3, "Q4_1"},     {7, "Q5_1"},     {9, "Q8_1"},      {15, "Q8_K"},     {24, "I8"},       {25, "I16"},
    {27, "I64"},     {28, "F64"},     {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"}, {34, "TQ1_0"},
    {35, "TQ2_0"},   {40, "NVFP4"},   {41, "Q1_0"},     {42, "Q2_0"},     {43, "F8_E4M3"},  {133, "Q6_0"},
    {134, "IQ1_BN"}, {135, "IQ2_BN"}, {137, "IQ2_K"},   {138, "IQ3_K"},   {139, "IQ4_K"},   {140, "IQ5_K"},
    {141, "IQ6_K"},  {144, "IQ4_KS"}, {145, "IQ2_KS"},  {146, "IQ4_KSS"}, {152, "IQ5_KS"},  {153, "IQ2_KT"},
    {154, "IQ3_KT"}, {155, "IQ4_KT"}, {156, "IQ3_KS"},  {157, "IQ2_KL"},  {158, "IQ1_KT"}};

std::optional<Format> gguf_format(std::string_view dtype) {
    const auto type = std::ranges::find(kTensorTypes, dtype, &TensorType::name);
    return type == std::end(kTensorTypes) ? std::nullopt : type->format;
}

static bool is_reading(const Cursor& c) { return c.status.ok() && !c.is_cut; }

static void refuse(Cursor& c, const std::string& why) {
    if (is_reading(c)) c.status = damaged(c.shard, why);
}

// The result is valid until the next read.
static std::string_view next_bytes(Cursor& c, uint64_t count) {
    constexpr int64_t kWindowBytes = 1 << 16;
    if (count > uint64_t(kMaxHeaderBytes - c.at_bytes))
        refuse(c, "its header is longer than the limit of " + human_bytes(kMaxHeaderBytes));
    if (!is_reading(c)) return {};
    const int64_t end = c.shard.need_bytes = c.at_bytes + int64_t(count);
    c.is_cut = end > c.shard.file_bytes;
    if (!c.is_cut && end > c.window_start + std::ssize(c.window)) {
        const int64_t window_end = std::min(c.shard.file_bytes, end + kWindowBytes);
        c.window_start = c.at_bytes;
        c.status = file_read_at(c.shard.file, c.at_bytes, window_end - c.at_bytes, &c.window);
    }
    if (!is_reading(c)) return {};
    return std::string_view(c.window).substr(std::exchange(c.at_bytes, end) - c.window_start, count);
}

template <class T>
static T next(Cursor& c) {
    T value = {};
    const std::string_view bytes = next_bytes(c, sizeof value);
    if (!bytes.empty()) memcpy(&value, bytes.data(), sizeof value);
    return value;
}

static int64_t next_count(Cursor& c, const char* of_what, int64_t limit) {
    const auto count = next<uint64_t>(c);
    if (count > uint64_t(limit))
        refuse(c, strf("it claims %lu %s, and the limit is %ld", count, of_what, limit));
    return is_reading(c) ? int64_t(count) : 0;
}

static std::string next_name(Cursor& c) {
    return std::string(next_bytes(c, next_count(c, "bytes for a name", kMaxGgufNameBytes)));
}

static Json next_scalar(Cursor& c, ValueType type, const std::string& key) {
    switch (type) {
        case ValueType::u8: return next<uint8_t>(c);
        case ValueType::i8: return next<int8_t>(c);
        case ValueType::u16: return next<uint16_t>(c);
        case ValueType::i16: return next<int16_t>(c);
        case ValueType::u32: return next<uint32_t>(c);
        case ValueType::i32: return next<int32_t>(c);
        case ValueType::u64: return next<uint64_t>(c);
        case ValueType::i64: return next<int64_t>(c);
        case ValueType::f32: return next<float>(c);
        case ValueType::f64: return next<double>(c);
        case ValueType::boolean: return next<uint8_t>(c) != 0;
        case ValueType::string: return next_bytes(c, next<uint64_t>(c));
        case ValueType::array: refuse(c, strf("%.200s is an array of arrays", key.c_str())); return {};
    }
    refuse(c, strf("%.200s has the unknown value type %u", key.c_str(), uint32_t(type)));
    return {};
}

static Json next_value(Cursor& c, const std::string& key, GgufLists lists) {
    if (const auto type = next<ValueType>(c); type != ValueType::array) return next_scalar(c, type, key);
    const auto type = next<ValueType>(c);
    const int64_t count = next_count(c, "values for an array", kMaxGgufValues);
    c.values += count;
    if (c.values > kMaxGgufValues) refuse(c, strf("its arrays hold over %ld values", kMaxGgufValues));
    const bool is_wanted = lists == GgufLists::all || !key.starts_with("tokenizer.ggml.");
    Json list = Json::array();
    for (int64_t i = 0; i < count && is_reading(c); i++) {
        if (is_wanted)
            list.push_back(next_scalar(c, type, key));
        else if (type == ValueType::string)
            next_bytes(c, next<uint64_t>(c));
        else
            next_scalar(c, type, key);
    }
    return list;
}

static Status refuse_type(const Shard& shard, const std::string& tensor, uint32_t id) {
    const TensorType* other = std::ranges::find(kOtherTypes, id, &TensorType::id);
    std::string supported;
    for (const TensorType& type : kTensorTypes)
        if (type.format) supported.append(supported.empty() ? "" : ", ").append(type.name);
    return fail("%s holds %.200s in the type %s, which is not supported; these are: %s",
                shard.file.path.c_str(), tensor.c_str(),
                other == std::end(kOtherTypes) ? std::to_string(id).c_str() : other->name.data(),
                supported.c_str());
}

// What is wrong with the tensor's size, or nothing. Its `end_bytes` then follow from `offset`.
static std::string set_extent(StoredTensor& tensor, std::optional<Format> format, uint64_t offset) {
    int64_t values = 1;
    for (int i = 0; i < tensor.shape.rank; i++)
        if (tensor.shape.dims[i] <= 0 || __builtin_mul_overflow(values, tensor.shape.dims[i], &values) ||
            values > kMaxOffset / 32)
            return "has an impossible shape";
    const int64_t cols = tensor.shape.dims[tensor.shape.rank - 1];
    if (format && cols % block_cols(*format) != 0)
        return strf("has rows of %ld values, which the blocks of %s do not divide", cols,
                    tensor.dtype.data());
    if (offset > kMaxOffset / 2) return "has an impossible offset";
    tensor.begin_bytes = int64_t(offset);
    tensor.end_bytes = tensor.begin_bytes + values / cols * code_bytes(format.value_or(Format::f32), cols);
    return "";
}

// Its offsets count from the start of the data.
static StoredTensor next_tensor(Cursor& c, int64_t alignment) {
    constexpr uint32_t kMaxRank = 4;
    StoredTensor tensor = {next_name(c)};
    const auto complain = [&](const std::string& wrong) {
        if (!wrong.empty()) refuse(c, strf("tensor %.200s %s", tensor.name.c_str(), wrong.c_str()));
    };
    const auto rank = next<uint32_t>(c);
    if (rank == 0 || rank > kMaxRank) complain(strf("has %u dimensions", rank));
    if (!is_reading(c)) return tensor;
    tensor.shape.rank = int(rank);
    for (int i = tensor.shape.rank; i-- > 0;) tensor.shape.dims[i] = next<int64_t>(c);
    const auto id = next<uint32_t>(c);
    const auto offset = next<uint64_t>(c);
    const auto type = std::ranges::find(kTensorTypes, id, &TensorType::id);
    if (is_reading(c) && type == std::end(kTensorTypes)) c.status = refuse_type(c.shard, tensor.name, id);
    if (!is_reading(c)) return tensor;
    tensor.dtype = type->name;
    complain(set_extent(tensor, type->format, offset));
    if (offset % alignment != 0) complain(strf("does not start at a multiple of %ld bytes", alignment));
    return tensor;
}

static void read_version(Cursor& c) {
    const char* path = c.shard.file.path.c_str();
    const bool has_magic = next_bytes(c, 4) == "GGUF";
    if (is_reading(c) && !has_magic) c.status = refuse_stand_in(path);
    if (is_reading(c) && !has_magic) c.status = fail("%s is not a GGUF file", path);
    const auto version = next<uint32_t>(c);
    if (!is_reading(c) || version == 2 || version == 3) return;
    c.status = version > 0 && version % (1 << 24) == 0
                   ? fail("%s is a big-endian GGUF file, which is not supported", path)
                   : fail("%s is of GGUF version %u; only 2 and 3 are supported", path, version);
}

static int64_t read_alignment(Cursor& c, const Json& metadata) {
    constexpr const char* kKey = "general.alignment";
    Status status;
    const Fields f = fields_of(metadata, c.shard.file.path, &status);
    const int64_t alignment = integer(f, kKey, 1, kMaxGgufAlignment, 32);
    expect(f, std::has_single_bit(uint64_t(alignment)), kKey, "must be a power of two");
    if (is_reading(c)) c.status = status;
    return alignment;
}

Status gguf_open(const std::string& path, GgufLists lists, Shard* shard, Json* metadata) {
    *metadata = nullptr;
    TRY(shard_map(path, shard));
    Cursor c = {*shard};
    read_version(c);
    const int64_t tensor_count = next_count(c, "tensors", kMaxGgufTensors);
    const int64_t key_count = next_count(c, "keys", kMaxGgufKeys);
    Json keys = Json::object();
    for (int64_t i = 0; i < key_count && is_reading(c); i++) {
        const std::string key = next_name(c);
        if (keys.contains(key)) refuse(c, strf("it has the key %.200s twice", key.c_str()));
        keys[key] = next_value(c, key, lists);
    }
    const int64_t alignment = read_alignment(c, keys);
    std::vector<StoredTensor> tensors;
    while (std::ssize(tensors) < tensor_count && is_reading(c)) tensors.push_back(next_tensor(c, alignment));
    if (!is_reading(c)) return c.status;

    for (StoredTensor& tensor : tensors) {
        tensor.begin_bytes += round_up(c.at_bytes, alignment);
        tensor.end_bytes += round_up(c.at_bytes, alignment);
    }
    shard->tensors = std::move(tensors);
    *metadata = std::move(keys);
    return order_tensors(*shard);
}

Status read_gguf_metadata(const std::string& path, GgufLists lists, Json* metadata) {
    Shard shard;
    TRY(gguf_open(path, lists, &shard, metadata));
    return metadata->is_null() ? damaged(shard, "it ends within its header") : Status{};
}

}  // namespace spillway
