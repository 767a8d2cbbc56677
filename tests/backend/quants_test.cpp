// The quants' decoders against the gguf package, and NVFP4's against its definition.
#include "format/quants.h"

#include <algorithm>

#include "numeric.h"

namespace spillway {

struct QuantDigest {
    const char* name;
    int id, block_cols, block_bytes;
    uint64_t digest;
};

constexpr QuantDigest kDigests[] = {
#include "backend/quant_digests.inc"
};

// As in tools/quants.py.
static uint64_t mixed(uint64_t number) {
    for (int round = 0; round < 2; round++) {
        number *= 0x9e3779b97f4a7c15;
        number ^= number >> 32;
    }
    return number;
}

static uint64_t digest_of(const Weight& w) {
    uint64_t digest = 0;
    for (int64_t first = 0; first < w.cols; first += kGroupCols) {
        float values[kGroupCols];
        dequantize_group(w, 0, first / kGroupCols, values);
        for (uint64_t col = first; const float value : values)
            digest +=
                mixed(col++ << 32 | std::bit_cast<uint32_t>(std::isfinite(value) ? value + 0.0f : INFINITY));
    }
    return digest;
}

TEST_CASE("each of ggml's quants decodes random blocks to the bits that the gguf package gives") {
    constexpr int64_t kCols = 1 << 19;
    CHECK(std::size(kDigests) + 1 == std::size(kQuantTypes));
    for (const QuantDigest& want : kDigests) {
        INFO(std::string(want.name));
        const GgmlType* type = std::ranges::find(kQuantTypes, want.id, &GgmlType::id);
        REQUIRE(type != std::end(kQuantTypes));
        CHECK(std::string_view(type->name) == want.name);
        const Format format = type->format;
        CHECK(block_cols(format) == want.block_cols);
        CHECK(code_bytes(format, want.block_cols) == want.block_bytes);
        std::vector<uint8_t> blocks(code_bytes(format, kCols));
        for (size_t i = 0; i < blocks.size(); i++) blocks[i] = uint8_t(mixed(i));
        CHECK(digest_of({format, blocks.data(), nullptr, 1, kCols}) == want.digest);
    }
}

TEST_CASE("NVFP4 is its code times its scale times the tensor's, for every code and scale") {
    constexpr int64_t kRows = 64, kCols = 64;
    std::vector<uint8_t> codes(kRows * kCols / 2), scales(kRows * kCols / 16);
    const auto code = [](int64_t i) { return uint((i * 7 + i / 16) % 16); };
    for (int64_t i = 0; i < kRows * kCols; i++) codes[i / 2] |= uint8_t(code(i) << i % 2 * 4);
    for (size_t i = 0; i < scales.size(); i++) scales[i] = uint8_t(i);
    const Weight w = {Format::nvfp4, codes.data(), scales.data(), kRows, kCols, 0, 0.3f};
    int64_t wrong = 0;
    for (int64_t i = 0; i < kRows * kCols; i++)
        wrong += weight_at(w, i / kCols, i % kCols) != e2m1(code(i)) * (e4m3(uint(i / 16)) * 0.3f);
    CHECK(wrong == 0);
}

TEST_CASE("made-up quants keep a matmul about as large as its input") {
    Lab lab;
    for (const GgmlType& type : kQuantTypes) {
        const Weight w = lab.weight(type.format, 16, 512);
        double squares = 0;
        for (int64_t i = 0; i < w.rows * w.cols; i++)
            squares += std::pow(weight_at(w, i / w.cols, i % w.cols), 2);
        CHECK_MESSAGE((squares > 0.25 * 16 && squares < 4 * 16), std::string(type.name));
    }
}

}  // namespace spillway
