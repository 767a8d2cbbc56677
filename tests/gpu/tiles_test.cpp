// A GPU chooses a matmul's tiles by its tokens and rows. How a prompt is cut into steps must change no bit.
#include "numeric.h"

namespace spillway {

static void check_tiles(int64_t rows, int64_t cols, std::initializer_list<int64_t> token_counts) {
    Lab lab;
    const Tensor x = lab.random(std::max(token_counts), cols);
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

TEST_CASE("a token has the same bits in the tiles that only large matrices get" *
          doctest::test_suite("wide")) {
    check_tiles(8190, 1024, {17, 100, 200, 1000});
}

}  // namespace spillway
