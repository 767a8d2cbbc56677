// Each way to store a matrix is found by its tensors' names, dtypes and shapes.
#include <fcntl.h>

#include "numeric.h"
#include "store/reader.h"
#include "store/synthetic.h"

namespace spillway {

// Lists what `bind` asks for, writes that, and opens it.
struct Written : TempFolder {
    Checkpoint checkpoint;
    Binder binder = {&checkpoint};
    int64_t listed_bytes = 0;

    template <class Bind>
    explicit Written(const Bind& bind) {
        Lab lab(1);
        Binder lister;
        bind(lister);
        listed_bytes = lister.bytes;
        REQUIRE_OK(write_synthetic_shards(lab.pool, path, lister.listing, 1, {}));
        REQUIRE_OK(checkpoint_open(path, &checkpoint));
    }

    const uint8_t* stored(const std::string& name) const {
        const Located& found = checkpoint.by_name.at(name);
        return found.shard->mapping.get() + found.tensor->begin_bytes;
    }
};

TEST_CASE("FP8 and MXFP8 keep their values under each kind of scale") {
    constexpr int64_t kRows = 200, kCols = 288;
    for (const Packing* packing : {&kScaleInvFp8, &kBf16ScaleInvFp8, &kWeightScaleFp8, &kScaledFp8,
                                   &kFloatScaledFp8, &kWeightScaleMxfp8, &kScaledMxfp8, &kBlockMxfp8}) {
        Written written([&](Binder& b) { bind_matrix(b, "m", {kRows, kCols}, {packing}); });
        const Weight w = bind_matrix(written.binder, "m", {kRows, kCols});
        REQUIRE_OK(binder_status(written.binder));
        CHECK(w.format == packing->format);
        CHECK(written.binder.bytes == written.listed_bytes);
        const uint8_t *codes = written.stored("m.weight"),
                      *scales = written.stored(std::string("m") + packing->scales_suffix);
        const std::string_view dtype = packing->scales_dtype;
        const int64_t block_cols = w.format == Format::fp8 ? 128 : 32;
        int64_t wrong = 0;
        for (int64_t i = 0; i < kRows * kCols; i++) {
            const int64_t row = i / kCols, col = i % kCols;
            const int64_t at = row / packing->block_rows * ceil_div(kCols, block_cols) + col / block_cols;
            const float scale = dtype == "F32"    ? float_at(scales + 4 * at)
                                : dtype == "BF16" ? bf16_at(scales + 2 * at)
                                                  : std::ldexp(1.0f, scales[at] - 127);
            wrong += weight_at(w, row, col) != e4m3(codes[i]) * scale;
        }
        CHECK(wrong == 0);
    }
}

TEST_CASE("FP8 may have a scale for each row, or one for all") {
    constexpr int64_t kRows = 200, kCols = 288;
    int tried = 0;
    for (const Packing& packing : kPackings) {
        if (packing.scales_of == ScalesOf::blocks) continue;
        tried++;
        Written written([&](Binder& b) { bind_matrix(b, "m", {kRows, kCols}, {&packing}); });
        const Weight w = bind_matrix(written.binder, "m", {kRows, kCols});
        REQUIRE_OK(binder_status(written.binder));
        CHECK(written.binder.small_bytes == scale_bytes(w));
        const Weight scales = {float_format(packing.scales_dtype).value_or(Format::f32),
                               written.stored("m.weight_scale")};
        const uint8_t* codes = written.stored("m.weight");
        int64_t wrong = 0;
        for (int64_t i = 0; i < kRows * kCols; i++) {
            const float scale = weight_at(scales, 0, packing.scales_of == ScalesOf::rows ? i / kCols : 0);
            wrong += scale == 0 || weight_at(w, i / kCols, i % kCols) != e4m3(codes[i]) * scale;
        }
        CHECK(wrong == 0);
    }
    CHECK(tried == 6);
}

TEST_CASE("NVFP4's global scale multiplies in ModelOpt's layout, and divides in that of compressed-tensors") {
    constexpr int64_t kRows = 20, kCols = 96;
    for (const bool is_modelopt : {true, false}) {
        Written written([&](Binder& b) {
            bind_matrix(b, "m", {kRows, kCols}, {is_modelopt ? &kNvfp4 : &kPackedNvfp4});
        });
        const Weight w = bind_matrix(written.binder, "m", {kRows, kCols});
        REQUIRE_OK(binder_status(written.binder));
        CHECK(written.binder.bytes == kRows * kCols * 9 / 16 + 4);
        const uint8_t *codes = written.stored(is_modelopt ? "m.weight" : "m.weight_packed"),
                      *scales = written.stored("m.weight_scale");
        const double global = is_modelopt ? float_at(written.stored("m.weight_scale_2"))
                                          : 1 / double(float_at(written.stored("m.weight_global_scale")));
        std::vector<float> got;
        Doubles want;
        for (int64_t i = 0; i < kRows * kCols; i++) {
            got.push_back(weight_at(w, i / kCols, i % kCols));
            want.push_back(e2m1(codes[i / 2] >> i % 2 * 4) * e4m3(scales[i / 16]) * global);
        }
        CHECK(error(got.data(), want) < 1e-6);
    }
    Binder lister;
    bind_matrix(lister, "m", {kRows, 48}, {&kNvfp4});
    CHECK_FAILS(binder_status(lister), "has 48 columns");
}

TEST_CASE("a re-encoded matrix counts with its new bytes alone, however its scales were stored") {
    for (const Packing* packing : {&kScaledFp8, &kBlockMxfp8, &kRowFp8}) {
        Recoding recoding = {{.dense = Format::q4}};
        Binder lister = {.recoding = &recoding};
        const Weight w = bind_matrix(lister, "m", {256, 256}, {packing});
        REQUIRE(w.format == Format::q4);
        CHECK(lister.bytes == weight_bytes(w));
    }
}

TEST_CASE("scales of an unknown shape, and stacks that cut a block, are refused") {
    constexpr Packing kOtherBlocks = {Format::mxfp8, ".weight", "F8_E4M3", ".weight_scale", "U8", 8};
    Written written([&](Binder& b) { bind_matrix(b, "m", {64, 64}, {&kOtherBlocks}); });
    bind_matrix(written.binder, "m", {64, 64});
    CHECK_FAILS(binder_status(written.binder), "m.weight_scale as U8 [8, 2]");
    Binder lister;
    bind_stacked_experts(lister, "gate_up", "down", 2, 128, 64, {&kScaleInvFp8});
    CHECK_FAILS(binder_status(lister), "gate_up stacks matrices of 64 rows");
}

// A sparse file, with the value `last` in the last byte of each tensor.
static void write_hollow(const std::string& path,
                         std::initializer_list<std::pair<const char*, Shape>> tensors, const char* dtype,
                         char last) {
    std::string header;
    std::vector<int64_t> ends = {0};
    for (const auto& [name, shape] : tensors) {
        const int64_t begin = ends.back();
        ends.push_back(begin + element_count(shape));
        header +=
            strf(R"(%c"%s":{"dtype":"%s","shape":%s,"data_offsets":[%ld,%ld]})", header.empty() ? '{' : ',',
                 name, dtype, shape_text(shape).c_str(), begin, ends.back());
    }
    header += '}';
    const uint64_t length = header.size();
    File file;
    REQUIRE_OK(file_open(path, O_WRONLY | O_CREAT, &file));
    REQUIRE_OK(
        file_write_at(file, 0, std::string(reinterpret_cast<const char*>(&length), sizeof length) + header));
    for (const int64_t end : std::span(ends).subspan(1))
        REQUIRE_OK(file_write_at(file, int64_t(sizeof length + length) + end - 1, {&last, 1}));
}

TEST_CASE(
    "the last slice of a stack beyond 4 GB is mapped and streamed, with its scales from another shard") {
    constexpr int64_t kExperts = 2200, kSide = 1024;
    const TempFolder folder;
    write_hollow(folder.path + "/model-1.safetensors",
                 {{"gate_up", {kExperts, 2 * kSide, kSide}}, {"down", {kExperts, kSide, kSide}}}, "F8_E4M3",
                 0x3c);
    write_hollow(
        folder.path + "/model-2.safetensors",
        {{"gate_up_scale", {kExperts, 2 * kSide, kSide / 32}}, {"down_scale", {kExperts, kSide, kSide / 32}}},
        "U8", char(129));
    Checkpoint checkpoint;
    REQUIRE_OK(checkpoint_open(folder.path, &checkpoint));
    Binder binder = {&checkpoint};
    const std::vector<Expert> experts =
        bind_stacked_experts(binder, "gate_up", "down", kExperts, kSide, kSide);
    REQUIRE_OK(binder_status(binder));
    const ReadRequest request = read_request(experts.at(kExperts - 1));
    Mapping memory;
    Read read;
    Reader reader;
    REQUIRE_OK(map_memory(read_buffer_bytes(request), &memory));
    REQUIRE_OK(reader_open(checkpoint.shards, &reader));
    read_start(reader, read, request, memory.get(), Urgency::needed);
    REQUIRE_OK(read_wait(reader, read));
    for (const Expert& e : {expert_of(request), expert_of(read.request)}) {
        CHECK(weight_at(e.gate, kSide - 1, kSide - 1) == 0);
        CHECK(weight_at(e.up, kSide - 1, kSide - 1) == 6);
        CHECK(weight_at(e.down, kSide - 1, kSide - 1) == 6);
    }
}

}  // namespace spillway
