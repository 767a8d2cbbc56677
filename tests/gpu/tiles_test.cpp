// A GPU chooses a matmul's tiles by its tokens and rows. How a prompt is cut into steps must change no bit.
#include "gpu/vendor_rounding.h"

namespace spillway {

constexpr int64_t kFp8Rows = 256, kFp8Cols = 1024;  // the smallest matrix that meets FP8 tokens

static void check_tiles(int64_t rows, int64_t cols, std::initializer_list<int64_t> token_counts) {
    Lab lab;
    const Tensor x = lab.random(std::max(token_counts), cols);
    if (cols >= kFp8Cols) round_as_vendor(x);  // so that FP8 tiles lose nothing either
    for (const Device& gpu : lab.devices()) {
        if (!gpu.table->layers) continue;
        for (const Format format :
             {Format::bf16, Format::fp8, Format::mxfp4, Format::q8, Format::q4, Format::mxfp8}) {
            const Weight w = lab.weight(format, rows, cols);
            Tensor want = {};
            for (const int64_t tokens : token_counts) {
                INFO(gpu.description, ", format ", int(format), ", ", tokens, " tokens");
                const Tensor y = lab.poisoned(tokens, rows);
                REQUIRE_OK(gpu.table->matmul(gpu.self(), y, {x.data, tokens, cols, x.stride}, w, false));
                CHECK(error(row_of(y, tokens - 1), reference_product(w, doubles(x, tokens - 1))) < 6e-3);
                if (!want.data) want = y;
                CHECK(same_bits(row_of(y, kShortSpanRows), row_of(want, kShortSpanRows), rows));
            }
        }
    }
}

TEST_CASE("a token of a long span has the same bits in tiles of every shape") {
    check_tiles(258, 256, {17, 40, 70});
}

// Its scales jump within and between blocks, and some blocks are zero.
static Weight uneven_weight(Lab& lab, Format format) {
    const Weight w = lab.weight(format, kFp8Rows, kFp8Cols);
    auto* const scales = const_cast<uint8_t*>(w.scales);
    const int64_t count = scale_bytes(w) / traits_of(format).scale_bytes;
    for (int64_t i = 0; i < count; i++) {
        const int64_t block = format == Format::fp8 ? i : i / 4;
        const auto exponent = uint(110 + random_bits(1, block) % 12 + random_bits(2, i) % 12);
        const float scale = block % 5 == 3 ? 0 : e8m0(exponent) * 1.3f;
        if (format == Format::fp8)
            memcpy(scales + i * sizeof scale, &scale, sizeof scale);
        else
            scales[i] = scale == 0 ? 0 : uint8_t(exponent);
    }
    return w;
}

TEST_CASE("tiles keep FP8 and MXFP4 weights exact, and round tokens no more than their vendors do") {
    constexpr int64_t kTokens = 20;
    Lab lab;
    const Tensor x = lab.random(kTokens, kFp8Cols), rounded = lab.poisoned(kTokens, kFp8Cols);
    const Tensor picks = lab.random(kTokens, kFp8Cols, 0), y = lab.poisoned(kTokens, kFp8Rows);
    const auto picked = [](int64_t token) { return token * 53 % kFp8Cols; };
    for (int64_t token = 0; token < kTokens; token++) {
        row_of(picks, token)[picked(token)] = e8m0(uint(100 + 3 * token));
        std::copy_n(row_of(x, token), x.cols, row_of(rounded, token));
    }
    round_as_vendor(rounded);
    for (const Device& gpu : lab.devices()) {
        if (gpu.backend != Backend::cuda) continue;
        for (const Format format : {Format::fp8, Format::mxfp4}) {
            INFO(gpu.description, ", format ", int(format));
            const Weight w = uneven_weight(lab, format);
            REQUIRE_OK(gpu.table->matmul(gpu.self(), y, picks, w, false));
            for (int64_t token = 0; token < kTokens; token++)
                CHECK(error(row_of(y, token), reference_product(w, doubles(picks, token))) <=
                      (format == Format::mxfp4 ? 0 : 2e-3));
            REQUIRE_OK(gpu.table->matmul(gpu.self(), y, x, w, false));
            double ours = 0, vendors = 0;
            for (int64_t token = 0; token < kTokens; token++) {
                const Doubles want = reference_product(w, doubles(x, token)),
                              theirs = reference_product(w, doubles(rounded, token));
                ours += error(row_of(y, token), want) / kTokens;
                vendors += error(std::vector<float>(theirs.begin(), theirs.end()).data(), want) / kTokens;
            }
            MESSAGE("off by ", ours, ", and with the vendor's rounding by ", vendors);
            CHECK(ours < 1.02 * vendors);  // the tensor cores' sums are a little short of float32
        }
    }
}

TEST_CASE("a token has the same bits in the tiles that only large matrices get" *
          doctest::test_suite("wide")) {
    check_tiles(8190, 1024, {17, 100, 200, 1000});
}

}  // namespace spillway
