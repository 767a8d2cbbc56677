#include "store/synthetic.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstring>
#include <map>

#include "base/random.h"
#include "format/encode.h"
#include "format/quants.h"

namespace spillway {

constexpr int64_t kSliceBytes = 4 << 20;  // what one task makes

enum class Holds { floats, codes, scales, tensor_scale, ids, integers };

// One tensor of a shard. A quantised matrix is stored as up to three.
struct Part {
    std::string name;
    const ListedTensor* of;
    Holds holds;
    std::string_view dtype;
    Shape shape;
    int64_t bytes;
};

static std::vector<Part> parts_of(const ListedTensor& t) {
    const Holds first = t.ids_below           ? Holds::ids
                        : !t.integers.empty() ? Holds::integers
                        : t.packing           ? Holds::codes
                                              : Holds::floats;
    std::vector<Part> parts;
    for (const StoredPart& part : stored_parts(t))
        parts.push_back({part.name, &t,
                         parts.empty()       ? first
                         : parts.size() == 1 ? Holds::scales
                                             : Holds::tensor_scale,
                         part.dtype, part.shape, part.bytes});
    return parts;
}

template <class T, class Encode>
static void fill_values(uint8_t* out, int64_t first, int64_t count, uint64_t stream, Fill fill,
                        const Encode& encode) {
    constexpr int kBatch = 256;
    const float step = fill.deviation * std::sqrt(3.0f) / 32768;
    for (int64_t done = 0; done < count; done += kBatch) {
        int16_t uniform[kBatch];
        for (int i = 0; i < kBatch; i += 4) {
            const uint64_t bits = random_bits(stream, (first + done + i) / 4);
            memcpy(uniform + i, &bits, sizeof bits);
        }
        T values[kBatch];
        for (int i = 0; i < kBatch; i++) values[i] = encode(fill.mean + float(uniform[i]) * step);
        memcpy(out + done * sizeof(T), values, std::min<int64_t>(kBatch, count - done) * sizeof(T));
    }
}

// Each byte is `base` plus random bits under `mask`.
static void fill_bytes(uint8_t* out, int64_t first, int64_t bytes, uint64_t stream, uint64_t mask,
                       uint64_t base) {
    constexpr uint64_t kEachByte = 0x0101010101010101;
    for (int64_t done = 0; done < bytes; done += 8) {
        const uint64_t bits = (random_bits(stream, (first + done) / 8) & mask * kEachByte) + base * kEachByte;
        if (bytes - done >= 8)
            memcpy(out + done, &bits, 8);
        else
            memcpy(out + done, &bits, bytes - done);
    }
}

static void fill_floats(uint8_t* out, int64_t first, int64_t bytes, uint64_t stream, Format format,
                        Fill fill) {
    if (format == Format::f32)
        fill_values<float>(out, first / 4, bytes / 4, stream, fill, [](float x) { return x; });
    if (format == Format::f16)
        fill_values<uint16_t>(out, first / 2, bytes / 2, stream, fill, [](float x) { return to_f16(x); });
    if (format == Format::bf16)
        fill_values<uint16_t>(out, first / 2, bytes / 2, stream, fill, [](float x) { return to_bf16(x); });
}

// A row is a run of ids from a random start, so they differ.
static void fill_ids(uint8_t* out, int64_t first, int64_t bytes, uint64_t stream, const ListedTensor& t) {
    for (int64_t i = first / 8; i < (first + bytes) / 8; i++) {
        const uint64_t id =
            (random_bits(stream, i / t.shape.dims[1]) / 2 + i % t.shape.dims[1]) % t.ids_below;
        memcpy(out + (i - first / 8) * 8, &id, 8);
    }
}

// The slice of the part that starts at byte `first`; returns its length.
static int64_t fill_slice(uint8_t* out, const Part& part, int64_t first, uint64_t seed) {
    const int64_t bytes = std::min(kSliceBytes, part.bytes - first);
    uint64_t stream = seed;
    for (const char c : part.name) stream = random_bits(stream, uint8_t(c));
    const ListedTensor& t = *part.of;
    // MXFP4 codes take every value and have a deviation of 2.9; FP8 codes are from +-8 to +-120, and have
    // one of 54. Scales spread over two octaves add a factor of 1.6.
    const bool is_fp8 = t.format == Format::fp8 || t.format == Format::mxfp8;
    const float scale = t.fill.deviation / ((is_fp8 ? 54 : 2.9f) * 1.6f) * std::sqrt(2.0f);
    switch (part.holds) {
        case Holds::floats: fill_floats(out, first, bytes, stream, t.format, t.fill); break;
        case Holds::codes:
            fill_bytes(out, first, bytes, stream, is_fp8 ? 0x9f : 0xff, is_fp8 ? 0x50 : 0);
            break;
        case Holds::scales:
            if (const std::optional<Format> format = float_format(part.dtype))
                fill_floats(out, first, bytes, stream, *format, {scale, scale / 4});
            else if (t.format == Format::nvfp4)
                fill_bytes(out, first, bytes, stream, 0x0f, 0x30);  // from 0.5 to 1.875
            else
                fill_bytes(out, first, bytes, stream, 1, 127 + std::ilogb(scale));
            break;
        case Holds::tensor_scale: {
            const float mean = t.packing->tensor_scale_divides ? 1 / scale : scale;
            fill_floats(out, first, bytes, stream, Format::f32, {mean, mean / 4});
            break;
        }
        case Holds::ids: fill_ids(out, first, bytes, stream, t); break;
        case Holds::integers: memcpy(out, t.integers.data() + first / 8, size_t(bytes)); break;
    }
    return bytes;
}

// Random codes, with scales such that a matmul preserves its input's magnitude.
static Weight synthesize_groups(Pool& pool, Weight w, uint64_t seed, uint8_t* memory) {
    const float scale = 1 / (std::sqrt(float(w.cols)) * (w.format == Format::q8 ? 74 : 16));
    parallel_for(pool, ceil_div(code_bytes(w), kSliceBytes), [&](int64_t i) {
        const int64_t first = i * kSliceBytes;
        fill_bytes(memory + first, first, std::min(kSliceBytes, code_bytes(w) - first), seed, 0xff, 0);
    });
    w.scales = memory + code_bytes(w);
    fill_floats(memory + code_bytes(w), 0, scale_bytes(w), ~seed, Format::bf16, {0, scale});
    return w;
}

static Weight synthesize_quant(Pool& pool, Weight w, uint64_t seed, uint8_t* memory) {
    parallel_for(pool, ceil_div(weight_bytes(w), kSliceBytes), [&](int64_t i) {
        const int64_t first = i * kSliceBytes;
        fill_bytes(memory + first, first, std::min(kSliceBytes, weight_bytes(w) - first), seed, 0xff, 0);
    });
    return scale_random_quant(w.format, w.rows, w.cols, 1 / std::sqrt(float(w.cols)), memory);
}

Weight synthesize(Pool& pool, Format format, int64_t rows, int64_t cols, uint64_t seed, uint8_t* memory) {
    if (is_quant(format)) return synthesize_quant(pool, {format, memory, nullptr, rows, cols}, seed, memory);
    if (format == Format::q8 || format == Format::q4)
        return synthesize_groups(pool, {format, memory, nullptr, rows, cols}, seed, memory);
    const Packing* packing = format == Format::mxfp4   ? &kPackedMxfp4
                             : format == Format::fp8   ? &kScaleInvFp8
                             : format == Format::mxfp8 ? &kWeightScaleMxfp8
                                                       : nullptr;
    const ListedTensor tensor = {".weight", format, {rows, cols}, {0, 1 / std::sqrt(float(cols))}, packing};
    Weight w = {format, memory, nullptr, rows, cols};
    for (const Part& part : parts_of(tensor)) {
        if (part.holds == Holds::scales) w.scales = memory;
        parallel_for(pool, ceil_div(part.bytes, kSliceBytes),
                     [&](int64_t i) { fill_slice(memory + i * kSliceBytes, part, i * kSliceBytes, seed); });
        memory += part.bytes;
    }
    return w;
}

static std::string shard_header(std::span<const Part> parts) {
    std::string header = R"({"__metadata__":{"format":"pt"})";
    for (int64_t offset = 0; const Part& part : parts) {
        header += strf(R"(,"%s":{"dtype":"%s","shape":%s,"data_offsets":[%ld,%ld]})", part.name.c_str(),
                       part.dtype.data(), shape_text(part.shape).c_str(), offset, offset + part.bytes);
        offset += part.bytes;
    }
    header += '}';
    header.resize(round_up(std::ssize(header), 8), ' ');
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

struct Writer {
    Pool& pool;
    const Monitor& monitor;
    uint64_t seed;
    int64_t total_bytes = 0, done_bytes = 0;
};

static Status write_shard(Writer& writer, const std::string& path, std::span<const Part> parts) {
    struct Slice {
        const Part* part;
        int64_t first, file_offset;
    };
    const std::string header = shard_header(parts);
    std::vector<Slice> slices;
    for (int64_t offset = std::ssize(header); const Part& part : parts) {
        for (int64_t first = 0; first < part.bytes; first += kSliceBytes)
            slices.push_back({&part, first, offset + first});
        offset += part.bytes;
    }
    File file;
    TRY(file_open(path, O_WRONLY | O_CREAT | O_EXCL, &file));
    TRY(file_write_at(file, 0, header));

    std::vector<Status> results(8 * pool_threads(writer.pool));  // a round's
    Mapping buffers;
    TRY(map_memory(std::ssize(results) * kSliceBytes, &buffers));
    for (std::span<const Slice> left = slices; !left.empty();) {
        if (is_cancelled(writer.monitor)) return cancelled();
        const size_t count = std::min(results.size(), left.size());
        std::atomic<int64_t> written = 0;
        parallel_for(writer.pool, int64_t(count), [&](int64_t i) {
            uint8_t* buffer = buffers.get() + i * kSliceBytes;
            const int64_t bytes = fill_slice(buffer, *left[i].part, left[i].first, writer.seed);
            results[i] =
                file_write_at(file, left[i].file_offset, {reinterpret_cast<char*>(buffer), size_t(bytes)});
            written += bytes;
        });
        for (const Status& result : results) TRY(result);
        // Starts writing back now, which keeps the drive busy.
        sync_file_range(file.fd, left[0].file_offset, written, SYNC_FILE_RANGE_WRITE);
        progress(writer.monitor, "writing", writer.done_bytes += written, writer.total_bytes, Unit::bytes);
        left = left.subspan(count);
    }
    return {};
}

Status write_synthetic_shards(Pool& pool, const std::string& folder, std::span<const ListedTensor> listing,
                              uint64_t seed, const Monitor& monitor) {
    Writer writer = {pool, monitor, seed};
    std::map<uint64_t, std::vector<Part>> shards;  // by layer; -1, for the rest, sorts last
    for (const ListedTensor& tensor : listing) {
        for (Part& part : parts_of(tensor)) {
            writer.total_bytes += part.bytes;
            shards[uint64_t(layer_of(tensor.name))].push_back(std::move(part));
        }
    }
    TRY(check_space(folder, writer.total_bytes));
    nlohmann::json index = {{"metadata", {{"total_size", writer.total_bytes}}}};
    for (size_t number = 1; auto& [layer, parts] : shards) {
        const std::string file = strf("model-%05zu-of-%05zu.safetensors", number++, shards.size());
        std::ranges::sort(parts, {}, &Part::name);
        TRY(write_shard(writer, strf("%s/%s", folder.c_str(), file.c_str()), parts));
        for (const Part& part : parts) index["weight_map"][part.name] = file;
    }
    return write_file(folder + "/" + kIndexFile, index.dump(2) + "\n");
}

}  // namespace spillway
