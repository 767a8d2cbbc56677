// The quants' decoders for one row at a time.
#include "format/quants.h"

#include <cmath>
#include <cstring>

#include "format/codebooks.h"
#include "format/encode.h"

namespace spillway {
namespace {

using Word = uint32_t;
using Real = float;
#define DECODER inline
#define UNROLLED(i, count) for (int i = 0; i < (count); i++)  // NOLINT(bugprone-macro-parentheses)

struct QuantRow {
    const uint8_t *codes, *scales;
    float tensor_scale;
};

struct TwoWords {
    Word at[2];
};

struct FourWords {
    Word at[4];
};

template <class Value>
Value value_at(const uint8_t* p) {
    Value value;
    memcpy(&value, p, sizeof value);
    return value;
}

Word byte_at(QuantRow row, int offset) { return row.codes[offset]; }
Word half_at(QuantRow row, int offset) { return value_at<uint16_t>(row.codes + offset); }
Word word_at(QuantRow row, int offset) { return value_at<Word>(row.codes + offset); }
FourWords four_words_at(QuantRow row, int offset) { return value_at<FourWords>(row.codes + offset); }
Word scale_pair_at(QuantRow row, int group) { return value_at<uint16_t>(row.scales + 2 * int64_t(group)); }
QuantRow with_block_bytes(QuantRow row, int) { return row; }
Word to_word(uint number) { return number; }
Real from_int(Word word) { return float(int32_t(word)); }
Real from_bits(Word word) { return uintBitsToFloat(word); }
Real from_f16(Word word) { return f16(word); }

Word look_up_bytes(Word indices, uint t0, uint t1, uint t2, uint t3) {
    const uint words[] = {t0, t1, t2, t3};
    Word found = 0;
    for (int i = 0; i < 32; i += 8)
        found |= Word(reinterpret_cast<const uint8_t*>(words)[indices >> i & 15]) << i;
    return found;
}

TwoWords look_up_entries(QuantRow, int first, int, Word a, Word b) {
    const uint16_t* book = kCodebooks + first;
    return {{book[a & 0xffff] | Word(book[a >> 16]) << 16, book[b & 0xffff] | Word(book[b >> 16]) << 16}};
}

#include "format/quant_decoders.h"

}  // namespace

void dequantize_group(const Weight& w, int64_t row, int64_t group, float* values) {
    const Weight r = weight_rows(w, row, 1);
    const QuantGroup g = decode_group(int(w.format), {r.codes, r.scales, r.tensor_scale}, int(group), false);
    const int bias = quant_traits(int(w.format)).bias;
    const auto* codes = reinterpret_cast<const uint8_t*>(g.codes);
    for (int half = 0; half < 2; half++)
        for (int i = 16 * half; i < 16 * half + 16; i++)
            values[i] = g.scales[half] * float(codes[i] - bias) - g.minimums[half];
}

// Makes d the factor of a block's scales. That of its minimums is such that the weights are centred on zero.
static void set_factor(Format format, uint8_t* block, float d) {
    const QuantTraits traits = quant_traits(int(format));
    const uint16_t factors[] = {to_f16(d), to_f16(d * float(traits.top) / 2)};
    const size_t bytes = traits.has_minimums ? 4 : 2;
    const bool is_last = format == Format::q2_k || format == Format::q3_k || format == Format::q6_k;
    if (format == Format::ggml_mxfp4)
        block[0] = uint8_t(127 + std::ilogb(d));
    else if (format == Format::iq1_m)
        for (int i = 0; i < 4; i++)
            block[49 + 2 * i] = uint8_t((block[49 + 2 * i] & 15) | factors[0] >> 4 * i << 4);
    else
        memcpy(block + (is_last ? traits.block_bytes - bytes : 0), factors, bytes);
}

// Of the first `groups` groups.
static float root_mean_square(const Weight& w, int64_t groups) {
    double squares = 1e-30;
    for (int64_t i = 0; i < groups; i++) {
        float values[kGroupCols];
        dequantize_group(w, i / (w.cols / kGroupCols), i % (w.cols / kGroupCols), values);
        for (const double value : values) squares += value * value;
    }
    return float(std::sqrt(squares / double(groups * kGroupCols)));
}

// Measures the deviation of the first few blocks under a factor of 1, and derives every block's factor from
// that.
Weight scale_random_quant(Format format, int64_t rows, int64_t cols, float deviation, uint8_t* memory) {
    Weight w = {format, memory, nullptr, rows, cols};
    const QuantTraits traits = quant_traits(int(format));
    const int64_t blocks = rows * cols / traits.block_cols, sampled = std::min<int64_t>(blocks, 16);
    const auto missing_factor = [&] {
        return deviation / root_mean_square(w, sampled * traits.block_cols / kGroupCols);
    };
    if (format == Format::nvfp4) {
        uint8_t* scales = memory + code_bytes(w);
        for (int64_t i = 0; i < scale_bytes(w); i++) scales[i] = (scales[i] & 15) | 0x60;  // from 32 to 120
        w.scales = scales;
        w.tensor_scale = missing_factor();
        return w;
    }
    for (int64_t i = 0; i < sampled; i++) set_factor(format, memory + i * traits.block_bytes, 1);
    const float d = missing_factor();
    for (int64_t i = 0; i < blocks; i++) {
        uint8_t* block = memory + i * traits.block_bytes;
        set_factor(format, block, d * (0.5f + float(block[8]) / 256));
    }
    return w;
}

}  // namespace spillway
