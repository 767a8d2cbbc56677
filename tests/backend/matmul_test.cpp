// The decode header, and every backend's matmul against a scalar reference on the same inputs.
#include "format/encode.h"
#include "format/quants.h"
#include "numeric.h"

namespace spillway {

constexpr float kCodeValues[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, -0.5f, -1, -1.5f, -2, -3, -4, -6};

// Inputs that rounding leaves as they are, whether to BF16 or to int8 per 32 values: each group is whole
// numbers up to 127, one of them 127, times a power of two.
static Tensor roundable(Lab& lab, int64_t rows, int64_t cols) {
    const Tensor x = lab.random(rows, cols, 127);
    for (int64_t i = 0; i < rows * cols; i++) {
        const int64_t row = i / cols, col = i % cols;
        float& value = row_of(x, row)[col];
        value = std::ldexp(col % kGroupCols == 0 ? 127 : std::round(value),
                           -6 - int((row + col / kGroupCols) % 3));
    }
    return x;
}

static Tensor identity(Lab& lab, int64_t size, float diagonal) {
    const Tensor x = lab.poisoned(size, size);
    for (int64_t i = 0; i < size * size; i++)
        row_of(x, i / size)[i % size] = i / size == i % size ? diagonal : 0;
    return x;
}

static Tensor product(Lab& lab, const Device& device, const Tensor& x, const Weight& w, bool exact) {
    const Tensor y = lab.poisoned(x.rows, w.rows);
    REQUIRE_OK(device.table->matmul(device.self(), y, x, w, exact));
    return y;
}

// Calls check(y) with x w^T from every device, in both arithmetics.
template <class Check>
static void on_every_device(Lab& lab, const std::vector<Device>& devices, const Tensor& x, const Weight& w,
                            const Check& check) {
    for (const Device& device : devices) {
        for (const bool exact : {true, false}) {
            INFO(device.description, " exact ", exact, " format ", int(w.format), " shape ", x.rows, " ",
                 w.cols, " ", w.rows);
            check(product(lab, device, x, w, exact));
        }
    }
}

static void check_against_reference(Lab& lab, const std::vector<Device>& devices, const Tensor& x,
                                    const Weight& w) {
    std::vector<Doubles> want;
    while (std::ssize(want) < x.rows) want.push_back(reference_product(w, doubles(x, std::ssize(want))));
    on_every_device(lab, devices, x, w, [&](const Tensor& y) {
        for (int64_t row = 0; row < y.rows; row++) REQUIRE(error(row_of(y, row), want[row]) < 1e-4);
        for (int64_t row = 0; row + 1 < y.rows; row++)
            REQUIRE(std::isnan(row_of(y, row)[y.cols]));  // the gap between rows
    });
}

TEST_CASE("the decode header gives the values of the specification") {
    for (uint code = 0; code < 16; code++) CHECK(e2m1(code) == kCodeValues[code]);
    CHECK((e8m0(0) == 0 && !std::signbit(e8m0(0))));
    CHECK(e8m0(1) == 0x1p-126f);
    CHECK(e8m0(127) == 1);
    CHECK(e8m0(255) == INFINITY);
    CHECK(bf16(0xc0a0) == -5);
    CHECK(f16(0xc500) == -5);
    CHECK(f16(0x0001) == 0x1p-24f);
    CHECK(f16(0x7c00) == INFINITY);
}

TEST_CASE("16-bit floats round to nearest, ties to even") {
    for (uint bits = 0; bits < 0x7c00; bits++) {
        REQUIRE(to_f16(-f16(bits)) == (bits | 0x8000));
        REQUIRE(to_bf16(bf16(bits)) == bits);
        if (bits < 0x7bff) REQUIRE(to_f16((f16(bits) + f16(bits + 1)) / 2) == bits + bits % 2);
    }
    CHECK(to_bf16(1 + 0x3p-8f) == 0x3f82);
    CHECK(f16(to_f16(1e6f)) == INFINITY);
    CHECK(std::isnan(f16(to_f16(NAN))));
}

TEST_CASE("every backend decodes all 16 MXFP4 codes exactly, in every column") {
    Lab lab;
    const std::vector<Device> devices = lab.devices();
    std::string names;
    for (const Device& device : devices) names += " " + device.description + ";";
    MESSAGE("devices under test:", names);

    constexpr int64_t kCols = 576;  // a whole block of the widest kernel, and a tail
    const auto code = [](int64_t row, int64_t col) { return uint8_t((row + col * 7 + col / 32) % 16); };
    std::vector<uint8_t> codes(16 * kCols / 2), scales(16 * kCols / 32, 127);
    for (int64_t i = 0; i < 16 * kCols; i++) codes[i / 2] |= code(i / kCols, i % kCols) << (i % 2 * 4);
    const Weight w = {Format::mxfp4, codes.data(), scales.data(), 16, kCols};
    const Tensor picks = identity(lab, kCols, 127);
    for (const int64_t tokens : {int64_t(1), kCols}) {
        on_every_device(lab, devices, {picks.data, tokens, kCols, picks.stride}, w, [&](const Tensor& y) {
            int64_t wrong = 0;
            for (int64_t i = 0; i < tokens * 16; i++)
                wrong += row_of(y, i / 16)[i % 16] != 127 * kCodeValues[code(i % 16, i / 16)];
            CHECK(wrong == 0);
        });
    }
}

TEST_CASE(
    "scale bytes 0, 127 and 255 mean 0, 1 and infinity on every backend, and nothing scales a row again") {
    Lab lab;
    const std::vector<uint8_t> codes(4 * 32, 0x22);  // all ones
    const std::vector<uint8_t> scales = {0, 0, 127, 127, 255, 127, 128, 125};
    for (const int64_t tokens : {1, 9}) {
        const Tensor x = lab.poisoned(tokens, 64);
        for (int64_t row = 0; row < tokens; row++) std::fill_n(row_of(x, row), 64, 127.0f);
        on_every_device(lab, lab.devices(), x, {Format::mxfp4, codes.data(), scales.data(), 4, 64},
                        [&](const Tensor& y) {
                            CHECK(doubles(y, tokens - 1) == Doubles{0, 64 * 127, INFINITY, 32 * 127 * 2.25});
                        });
    }
}

TEST_CASE("every backend decodes all FP8 codes exactly, each under its own block's scale") {
    Lab lab;
    constexpr int64_t kRows = 260, kCols = 144;  // partial blocks on both sides
    std::vector<uint8_t> codes(kRows * kCols);
    for (size_t i = 0; i < codes.size(); i++) codes[i] = uint8_t(i / kCols + i % kCols * 5);
    const float scales[3][2] = {{1, 2}, {4, 8}, {0.5f, 0.25f}};
    const Weight whole = {Format::fp8, codes.data(), reinterpret_cast<const uint8_t*>(scales), kRows, kCols};
    const auto value = [](int code) {
        const int exponent = code >> 3 & 15, mantissa = code & 7;
        return (code & 128 ? -1 : 1) * std::ldexp((exponent ? 8 : 0) + mantissa, std::max(exponent, 1) - 10);
    };
    const Tensor picks = identity(lab, kCols, 1);
    for (const int64_t first : {0, 100}) {
        on_every_device(lab, lab.devices(), picks, weight_rows(whole, first, kRows - first),
                        [&](const Tensor& y) {
                            int64_t wrong = 0;
                            for (int64_t row = first; row < kRows; row++)
                                for (int64_t col = 0; col < kCols; col++)
                                    wrong += row_of(y, col)[row - first] !=
                                             value(codes[row * kCols + col]) * scales[row / 128][col / 128];
                            CHECK(wrong == 0);
                        });
    }
}

TEST_CASE("every backend decodes all MXFP8 codes exactly, each under its own group's scale") {
    Lab lab;
    constexpr int64_t kRows = 40;
    for (const int64_t cols : {128, 176}) {  // whole blocks, as tiles need, and a partial group
        std::vector<uint8_t> codes(kRows * cols), scales(kRows * scale_bytes(Format::mxfp8, cols));
        for (size_t i = 0; i < codes.size(); i++) codes[i] = uint8_t(i / cols * 7 + i % cols * 5);
        for (size_t i = 0; i < scales.size(); i++) scales[i] = uint8_t(110 + i * 7 % 19);
        const Weight w = {Format::mxfp8, codes.data(), scales.data(), kRows, cols};
        const Tensor picks = identity(lab, cols, 1);
        for (const int64_t tokens : {int64_t(3), cols}) {
            const int64_t first = cols - tokens;
            on_every_device(lab, lab.devices(), {row_of(picks, first), tokens, cols, picks.stride}, w,
                            [&](const Tensor& y) {
                                int64_t wrong = 0;
                                for (int64_t row = 0; row < kRows; row++)
                                    for (int64_t col = first; col < cols; col++)
                                        wrong +=
                                            row_of(y, col - first)[row] !=
                                            std::ldexp(e4m3(codes[row * cols + col]),
                                                       scales[row * ceil_div(cols, 32) + col / 32] - 127);
                                CHECK(wrong == 0);
                            });
        }
    }
}

TEST_CASE("the largest q8 and q4 codes times the largest inputs do not overflow") {
    Lab lab;
    constexpr int kLevels[16] = {-32, -27, -21, -16, -12, -9, -6, -3, 0, 2, 5, 8, 11, 15, 20, 27};
    for (uint code = 0; code < 16; code++) CHECK(q4_level(code) == kLevels[code]);
    const std::vector<uint16_t> scales(16, to_bf16(-2));
    const Tensor x = lab.poisoned(1, 512);
    std::fill_n(x.data, x.cols, 127.0f);
    const auto check = [&](Format format, uint8_t byte, float value) {
        const std::vector<uint8_t> codes(code_bytes(format, 512), byte);
        const Weight w = {format, codes.data(), reinterpret_cast<const uint8_t*>(scales.data()), 1, 512};
        on_every_device(lab, lab.devices(), x, w,
                        [&](const Tensor& y) { CHECK(y.data[0] == -2 * 512 * 127 * value); });
    };
    check(Format::q8, 0x80, -128);
    check(Format::q8, 0x7f, 127);
    check(Format::q4, 0x00, -32);
    check(Format::q4, 0xff, 27);
}

TEST_CASE("matmuls match the scalar reference on small and awkward shapes") {
    Lab lab;
    const std::vector<Device> devices = lab.devices();
    const int64_t shapes[][3] = {{1, 64, 32},   {4, 128, 64}, {1, 2048, 16}, {1, 96, 8},
                                 {1, 80, 8},    {2, 1, 1},    {3, 37, 5},    {7, 530, 19},
                                 {13, 4700, 7}, {2, 4700, 3}, {200, 96, 33}, {19, 768, 9}};
    for (const Format format : kAllFormats)
        for (const auto& [tokens, cols, rows] : shapes)
            check_against_reference(lab, devices, roundable(lab, tokens, cols),
                                    lab.weight(format, rows, cols));
}

TEST_CASE("matmuls of every quant match the scalar reference") {
    Lab lab;
    const std::vector<Device> devices = lab.devices(), cpus = lab.cpus();
    for (const GgmlType& type : kQuantTypes) {
        const int64_t cols = 768 + (block_cols(type.format) == kGroupCols ? 64 : 0);  // with a partial panel
        const Weight w = weight_rows(lab.weight(type.format, 38, cols), 1, 37);
        check_against_reference(lab, devices, roundable(lab, 1, cols), w);
        // A software GPU would compile a kernel for each quant, and the op table has those for several
        // tokens.
        const Weight few_rows = lab.weight(type.format, 3, cols);
        check_against_reference(lab, cpus, roundable(lab, 19, cols), few_rows);
        check_against_reference(lab, cpus, roundable(lab, 35, cols), w);
    }
}

TEST_CASE("the tiles of a GPU keep a quant's weights, however large or small") {
    Lab lab;
    const std::vector<Device> devices = lab.devices();
    Weight w = lab.weight(Format::nvfp4, 5, 128);
    for (const float scale : {1e-12f, 1e12f}) {
        w.tensor_scale = scale;
        check_against_reference(lab, devices, roundable(lab, 17, w.cols), w);
    }
    // Rows that begin with zeros or with small weights, which misleads a tile about their range.
    w = lab.weight(Format::q8_0, 5, 128);
    for (const auto& [row, factor] : {std::pair(1, 0.0f), {2, 1e-7f}}) {
        for (const int64_t col : {0L, int64_t(kGroupCols)}) {
            const uint16_t bits = to_f16(factor);
            memcpy(const_cast<uint8_t*>(weight_rows(w, row, 1).codes) + code_bytes(w.format, col), &bits, 2);
        }
    }
    check_against_reference(lab, devices, roundable(lab, 17, w.cols), w);
}

TEST_CASE("a quant gives the same bits with any tokens, on every processor that fuses its multiply-adds") {
    Lab lab;
    std::vector<Device> cpus = lab.cpus();
    if (cpus.size() > 1) cpus.pop_back();  // the portable kernels
    const Tensor x = lab.random(7, 1280);
    for (const GgmlType& type : kQuantTypes) {
        const Weight w = lab.weight(type.format, 21, x.cols);
        for (const bool exact : {false, true}) {
            const Tensor want = product(lab, cpus[0], {x.data, 1, x.cols, x.stride}, w, exact);
            for (const Device& cpu : cpus)
                CHECK_MESSAGE(same_bits(product(lab, cpu, x, w, exact).data, want.data, w.rows),
                              std::string(type.name), " on ", cpu.description);
        }
    }
}

TEST_CASE("the largest codes of a quant times the largest inputs do not overflow") {
    Lab lab;
    const std::vector<Device> cpus = lab.cpus();
    const Tensor x = lab.poisoned(1, 256);
    std::fill_n(x.data, x.cols, 127.0f);
    for (const GgmlType& type : kQuantTypes) {
        if (type.format == Format::nvfp4) continue;  // whose codes are MXFP4's
        for (const uint8_t byte : {0x77, 0x7f, 0xff}) {
            std::vector<uint8_t> blocks(code_bytes(type.format, x.cols), byte);
            check_against_reference(lab, cpus, x,
                                    scale_random_quant(type.format, 1, x.cols, 1, blocks.data()));
        }
    }
}

TEST_CASE("FP8 may have a scale for each row") {
    Lab lab;
    const std::vector<Device> devices = lab.devices();
    for (const int64_t cols : {200, 256}) {
        Weight w = lab.weight(Format::fp8, 40, cols);
        std::vector<float> scales(2 * w.rows);
        for (size_t i = 0; i < scales.size(); i++) scales[i] = std::ldexp(1.3f, -int(i / 2 % 7));
        w.scales = reinterpret_cast<const uint8_t*>(scales.data());
        w.has_row_scales = true;
        CHECK(weight_at(w, 9, 130) == e4m3(w.codes[9 * cols + 130]) * 1.3f / 4);
        for (const int64_t tokens : {1, 35})
            check_against_reference(lab, devices, roundable(lab, tokens, cols), weight_rows(w, 16, 24));
    }
}

TEST_CASE("MXFP4 matmuls match the scalar reference at Kimi K3's shapes") {
    Lab lab;
    const std::vector<Device> devices = lab.devices();
    check_against_reference(lab, devices, roundable(lab, 1, 3584), lab.weight(Format::mxfp4, 3072, 3584));
    check_against_reference(lab, devices, roundable(lab, 5, 3072), lab.weight(Format::mxfp4, 3584, 3072));
}

TEST_CASE("exact arithmetic keeps inputs whole, and the default rounds them only a little") {
    Lab lab;
    const Tensor x = lab.random(1, 1024);
    for (const Format format : kAllFormats) {
        const Weight w = lab.weight(format, 64, 1024);
        const Doubles want = reference_product(w, doubles(x, 0));
        for (const Device& device : lab.devices()) {
            CHECK(error(product(lab, device, x, w, true).data, want) < 1e-6);
            CHECK(error(product(lab, device, x, w, false).data, want) <
                  6e-3);  // a step is 1/127 of the largest
        }
    }
}

TEST_CASE("an input that is not a number is not rounded away") {
    Lab lab;
    const Tensor x = lab.random(1, 128);
    x.data[70] = NAN;
    for (const Format format : kAllFormats)
        on_every_device(lab, lab.devices(), x, lab.weight(format, 4, 128),
                        [](const Tensor& y) { CHECK(std::isnan(y.data[0])); });
}

TEST_CASE("a token's bits depend neither on the other tokens nor on the threads") {
    Lab lab(3), alone(1);
    const std::vector<Device> devices = lab.devices(), single_threaded = alone.devices();
    for (const Tensor& x : {lab.random(16, 4640), lab.random(16, 1536)}) {
        for (const Format format : kAllFormats) {
            const Weight w = lab.weight(format, 70, x.cols);
            for (size_t i = 0; i < 2 * devices.size(); i++) {
                for (const int64_t tokens : {1, 2, 4, 5, 16}) {
                    const Tensor last = {row_of(x, tokens - 1), 1, x.cols, x.stride};
                    const Tensor all =
                        product(lab, devices[i / 2], {x.data, tokens, x.cols, x.stride}, w, i % 2);
                    CHECK(same_bits(row_of(all, tokens - 1),
                                    product(lab, single_threaded[i / 2], last, w, i % 2).data, w.rows));
                }
            }
        }
    }
}

}  // namespace spillway
