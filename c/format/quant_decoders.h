// What the bits of each quant mean. This is the one definition for every backend. A Word is an unsigned
// 32-bit integer and a Real a float, or on the CPU a vector of them with a lane for each row. Whoever
// includes this defines those, DECODER, UNROLLED, QuantRow, TwoWords and FourWords (with `Word at[]`), and:
//
//   byte_at, half_at, word_at, four_words_at(row, offset)   bits of the row's codes
//   scale_pair_at(row, group)                 NVFP4's two scale bytes, which row.tensor_scale multiplies
//   with_block_bytes(row, bytes)              the row, which may learn how its blocks are aligned
//   to_word(number)
//   from_int, from_bits, from_f16(word)       a Real; the last ignores the upper half
//   look_up_bytes(indices, t0, t1, t2, t3)    byte by byte, among sixteen; or eight, if t2 and t3 are 0
//   look_up_entries(row, first, count, a, b)  half by half, in that part of the codebooks

// Four columns in each word, in their order. quant_list.h says how they make weights.
struct QuantGroup {
    Word codes[8];
    Real scales[2], minimums[2];  // for each half of the group
};

struct QuantPlace {
    int at;     // the offset of a block
    int group;  // within it
    uint bias;
    bool is_signed;  // the codes are wanted as int8, less their bias
};

CONST uint kEachByte = 0x01010101u, kLowNibbles = 0x0f0f0f0fu;

#define AS_WANTED(codes, p) \
    ((p).is_signed && (p).bias != 0u ? ((codes) + (128u - (p).bias) * kEachByte) ^ 0x80808080u : (codes))

// Applies `is_signed` to codes that a decoder has computed. Decoders that look codes up apply it to their
// tables instead.
DECODER QuantGroup as_wanted(QuantGroup g, QuantPlace p) {
    UNROLLED (i, 8) g.codes[i] = AS_WANTED(g.codes[i], p);
    return g;
}

// ---- Bit fields

DECODER QuantGroup with_scales(Real first, Real second) {
    const Word zero = to_word(0u);
    const QuantGroup g = {{zero, zero, zero, zero, zero, zero, zero, zero},
                          {first, second},
                          {from_bits(zero), from_bits(zero)}};
    return g;
}

DECODER QuantGroup with_scale(Real scale) { return with_scales(scale, scale); }

DECODER Real f16_at(QuantRow row, int offset) { return from_f16(half_at(row, offset)); }

// Moves `bits` bits of each of 32 bytes into the codes, from bit `from` to bit `to`.
DECODER QuantGroup with_field(QuantGroup g, QuantRow row, int offset, int from, int bits, int to) {
    const uint mask = (((1u << bits) - 1u) << to) * kEachByte;
    UNROLLED (part, 2) {
        const FourWords four = four_words_at(row, offset + 16 * part);
        UNROLLED (i, 4)
            g.codes[4 * part + i] |=
                (from >= to ? four.at[i] >> (from - to) : four.at[i] << (to - from)) & mask;
    }
    return g;
}

// The low nibbles of sixteen bytes, and then their high ones.
DECODER QuantGroup with_nibbles(QuantGroup g, QuantRow row, int offset) {
    const FourWords four = four_words_at(row, offset);
    UNROLLED (i, 8) g.codes[i] = four.at[i % 4] >> (i / 4 * 4) & kLowNibbles;
    return g;
}

#ifndef HAS_OWN_SPREAD_BITS
// Gives bits 4 i to 4 i + 3 to the four codes, as their bit `to`.
DECODER Word spread_bits(Word codes, Word bits, int i, int to) {
    return codes | ((bits >> 4 * i & 15u) * (0x00204081u << to) & kEachByte << to);
}
#endif

// A table of sixteen codes.
struct Levels {
    uint t0, t1, t2, t3;
};

// The eight magnitudes in `low` and `high`, and then their negatives.
DECODER Levels signed_levels(uint low, uint high, QuantPlace p) {
    const uint zero = p.bias * kEachByte;
    const Levels levels = {AS_WANTED(zero + low, p), AS_WANTED(zero + high, p), AS_WANTED(zero - low, p),
                           AS_WANTED(zero - high, p)};
    return levels;
}

#ifndef HAS_OWN_NIBBLE_LEVELS
// Looks up eight nibbles: the low ones and then the high ones, or `in_order`.
DECODER TwoWords nibble_levels(Word nibbles, bool in_order, uint t0, uint t1, uint t2, uint t3) {
    TwoWords found;
    UNROLLED (i, 2) {
        const Word apart = (nibbles >> 16 * i & 255u) | ((i == 0 ? nibbles << 8 : nibbles >> 8) & 0xff0000u);
        found.at[i] =
            look_up_bytes((in_order ? apart | apart << 4 : nibbles >> 4 * i) & kLowNibbles, t0, t1, t2, t3);
    }
    return found;
}
#endif

// Of the nibbles of sixteen bytes: as in with_nibbles, or `in_order`.
DECODER QuantGroup with_levels(QuantGroup g, QuantRow row, int offset, Levels levels, bool in_order) {
    const FourWords four = four_words_at(row, offset);
    UNROLLED (i, 4) {
        const TwoWords found =
            nibble_levels(four.at[i], in_order, levels.t0, levels.t1, levels.t2, levels.t3);
        UNROLLED (j, 2) g.codes[in_order ? 2 * i + j : i + 4 * j] = found.at[j];
    }
    return g;
}

// ---- Evenly spaced levels
// From here on, a list above a decoder gives the fields of its block, in their order in memory. A factor is
// the F16 that multiplies all scales of the block, which ggml calls d.

DECODER QuantGroup decode_q4_0(QuantRow row, QuantPlace p) {
    return as_wanted(with_nibbles(with_scale(f16_at(row, p.at)), row, p.at + 2), p);
}

DECODER QuantGroup decode_q5_0(QuantRow row, QuantPlace p) {
    QuantGroup g = with_nibbles(with_scale(f16_at(row, p.at)), row, p.at + 6);
    const Word fifth_bits = word_at(row, p.at + 2);
    UNROLLED (i, 8) g.codes[i] = spread_bits(g.codes[i], fifth_bits, i, 4);
    return as_wanted(g, p);
}

DECODER QuantGroup decode_q8_0(QuantRow row, QuantPlace p) {
    QuantGroup g = with_field(with_scale(f16_at(row, p.at)), row, p.at + 2, 0, 8, 0);
    UNROLLED (i, 8) g.codes[i] ^= p.is_signed ? 0u : p.bias * kEachByte;
    return g;
}

// Four groups share each run of 32 bytes.
DECODER QuantGroup with_two_bits(QuantGroup g, QuantRow row, int offset, int group, int to) {
    return with_field(g, row, offset + group / 4 * 32, group % 4 * 2, 2, to);
}

// A byte for each 16 columns, with its scale below its minimum; the codes; the F16 factors of both.
DECODER QuantGroup decode_q2_k(QuantRow row, QuantPlace p) {
    const Word pair = half_at(row, p.at + 2 * p.group), factors = word_at(row, p.at + 80);
    const Real d = from_f16(factors), d_minimum = from_f16(factors >> 16);
    QuantGroup g = with_scales(d * from_int(pair & 15u), d * from_int(pair >> 8 & 15u));
    g.minimums[0] = d_minimum * from_int(pair >> 4 & 15u);
    g.minimums[1] = d_minimum * from_int(pair >> 12);
    return with_two_bits(g, row, p.at + 16, p.group, 0);
}

// The codes' third bits; their low two; the low four and the high two bits of 16 scales; their factor.
DECODER QuantGroup decode_q3_k(QuantRow row, QuantPlace p) {
    const Word low = half_at(row, p.at + 96 + p.group % 4 * 2) >> (p.group / 4 * 4) & 0x0f0fu;
    const Word high = half_at(row, p.at + 104 + p.group % 2 * 2) >> (p.group / 2 * 2) & 0x0303u;
    const Word pair = low | high << 4;
    const Real d = f16_at(row, p.at + 108);
    const QuantGroup g = with_scales(d * from_int((pair & 255u) - 32u), d * from_int((pair >> 8) - 32u));
    return as_wanted(with_two_bits(with_field(g, row, p.at, p.group, 1, 2), row, p.at + 32, p.group, 0), p);
}

// Q4_K and Q5_K begin with two F16 factors and three words for eight scales and minimums of six bits. Those
// of the first four groups fill the low bits of two words. The others have nibbles in the third, and the
// rest.
DECODER QuantGroup with_six_bit_scales(QuantRow row, QuantPlace p, int nibbles_offset) {
    const FourWords head = four_words_at(row, p.at);
    Real both[2];
    UNROLLED (i, 2) {
        const Word first = head.at[1 + i];
        const Word four =
            p.group < 4 ? first : (head.at[3] >> 4 * i & kLowNibbles) | (first >> 2 & 0x30303030u);
        both[i] = from_f16(head.at[0] >> 16 * i) * from_int(four >> (p.group % 4 * 8) & 63u);
    }
    QuantGroup g = with_scale(both[0]);
    UNROLLED (i, 2) g.minimums[i] = both[1];
    return with_field(g, row, p.at + nibbles_offset + p.group / 2 * 32, p.group % 2 * 4, 4, 0);
}

DECODER QuantGroup decode_q4_k(QuantRow row, QuantPlace p) { return with_six_bit_scales(row, p, 16); }

DECODER QuantGroup decode_q5_k(QuantRow row, QuantPlace p) {
    return with_field(with_six_bit_scales(row, p, 48), row, p.at + 16, p.group, 1, 4);
}

// The codes' low four bits; their high two; an int8 scale for each 16 columns; their factor.
DECODER QuantGroup decode_q6_k(QuantRow row, QuantPlace p) {
    const Word pair = half_at(row, p.at + 192 + 2 * p.group) ^ 0x8080u;
    const Real d = f16_at(row, p.at + 208);
    QuantGroup g = with_scales(d * from_int((pair & 255u) - 128u), d * from_int((pair >> 8) - 128u));
    g = with_field(g, row, p.at + p.group / 4 * 64 + p.group % 2 * 32, p.group / 2 % 2 * 4, 4, 0);
    return as_wanted(with_two_bits(g, row, p.at + 128, p.group, 4), p);
}

// ---- Sixteen uneven levels

// ggml's kvalues_iq4nl, plus 128: -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113.
DECODER QuantGroup iq4_group(Real scale, QuantRow row, QuantPlace p, int offset) {
    const Levels levels = {AS_WANTED(0x3f2d1801u, p), AS_WANTED(0x766a5d4fu, p), AS_WANTED(0xa6998d81u, p),
                           AS_WANTED(0xf1d9c5b5u, p)};
    return with_levels(with_scale(scale), row, offset, levels, false);
}

DECODER QuantGroup decode_iq4_nl(QuantRow row, QuantPlace p) {
    return iq4_group(f16_at(row, p.at), row, p, p.at + 2);
}

// A factor; the high two and the low four bits of eight scales; the codes.
DECODER QuantGroup decode_iq4_xs(QuantRow row, QuantPlace p) {
    const Word head = word_at(row, p.at), low = word_at(row, p.at + 4) >> 4 * p.group & 15u;
    const Real scale = from_f16(head) * from_int((low | (head >> (12 + 2 * p.group) & 48u)) - 32u);
    return iq4_group(scale, row, p, p.at + 8 + 16 * p.group);
}

// The levels are doubled, which makes them whole, so the scales are halved.
DECODER Levels e2m1_levels(QuantPlace p) { return signed_levels(0x03020100u, 0x0c080604u, p); }

// Unlike in e8m0(), the exponents 0 and 255 are powers of two as well.
DECODER QuantGroup decode_ggml_mxfp4(QuantRow row, QuantPlace p) {
    const Word exponent = byte_at(row, p.at);
    const Real scale = from_bits(exponent < 2u ? (exponent + 1u) << 21 : (exponent - 1u) << 23);
    return with_levels(with_scale(scale), row, p.at + 1, e2m1_levels(p), false);
}

// As in e4m3(), a scale is read as an F16 that is 256 times too small.
DECODER QuantGroup decode_nvfp4(QuantRow row, QuantPlace p) {
    const Word pair = scale_pair_at(row, p.at / 16);
    const float factor = 128.0f * row.tensor_scale;
    const QuantGroup g = with_scales(from_f16((pair << 8 & 0x8000u) | (pair << 7 & 0x3f80u)) * factor,
                                     from_f16((pair & 0x8000u) | (pair >> 1 & 0x3f80u)) * factor);
    return with_levels(g, row, p.at, e2m1_levels(p), true);
}

// ---- Codebooks. An entry names the levels of eight columns, or in IQ3 of four.

// Where each begins in codebooks.inc.
CONST int kIq2XxsBook = 0, kIq2XsBook = 256, kIq2SBook = 768, kIq3XxsBook = 1792, kIq3SBook = 2048,
          kIq1Book = 2560;

#ifndef HAS_OWN_CODEBOOK_STEPS
// The entries of four indices, each with its nibbles spread over a word. `even` has the first and the third
// index in its halves.
DECODER FourWords entries_of(QuantRow row, int first, int count, Word even, Word odd) {
    const TwoWords pairs = look_up_entries(row, first, count, even, odd);
    FourWords entries;
    UNROLLED (i, 2) {
        const Word pair = pairs.at[i];
        entries.at[i] = (pair & 0x0f0fu) | (pair << 12 & 0x0f0f0000u);
        entries.at[i + 2] = (pair >> 16 & 0x0f0fu) | (pair >> 4 & 0x0f0f0000u);
    }
    return entries;
}

// The same for indices that have their low bytes in `low`, and their other bits `stride` apart in `high`.
DECODER FourWords split_entries_of(QuantRow row, int first, int count, Word low, Word high, int stride) {
    Word pairs[2];
    UNROLLED (i, 2) {
        const Word bits = high >> i * stride;
        pairs[i] = (low >> 8 * i & 0x00ff00ffu) |
                   ((bits << 8 | bits << (24 - 2 * stride)) & uint(count - 256) * 0x10001u);
    }
    return entries_of(row, first, count, pairs[0], pairs[1]);
}

// In IQ1 and IQ2, a nibble has two levels: for a column, and for the one four places on. These are the levels
// for word i of the group, which has its entry in common with a neighbour.
DECODER Word paired_levels(Word entry, int i) { return entry >> (i % 2 * 2) & 3u * kEachByte; }

// Word i of a group's codes. `signs` has a bit for each column, which chooses between two tables.
DECODER Word iq2_codes(Word entry, Word signs, int i, uint positive, uint negative) {
    return look_up_bytes(spread_bits(paired_levels(entry, i), signs, i, 2), positive, negative, 0u, 0u);
}

DECODER Word iq3_codes(Word entry, Word signs, int i, uint t0, uint t1, uint t2, uint t3) {
    return look_up_bytes(spread_bits(entry, signs, i, 3), t0, t1, t2, t3);
}

// Eight times the level, plus 2 unless that bit of `lowered` is set.
DECODER Word iq1_codes(Word entry, Word lowered, int bit, int i) {
    return paired_levels(entry, i) << 3 | (~lowered >> bit & 1u) * (2u * kEachByte);
}

// Each byte has seven signs, and gets an eighth that makes the number of negative ones even.
DECODER Word with_parity(Word signs) {
    Word parity = signs ^ signs << 4;
    parity ^= parity << 2;
    return signs | ((parity ^ parity << 1) & 0x80808080u);
}

// Four runs of seven signs lie below the scale.
DECODER Word packed_signs(Word bits) {
    return with_parity((bits & 0x7fu) | (bits << 1 & 0x7f00u) | (bits << 2 & 0x7f0000u) |
                       (bits << 3 & 0x7f000000u));
}
#endif

// A stored s stands for 2 s + 1.
DECODER Real odd_scale(Real d, Word s) { return d * from_int(s + s + 1u); }

// The levels are 8, 25 and 43.
DECODER QuantGroup iq2_group(QuantRow row, QuantPlace p, Word first_scale, Word second_scale,
                             FourWords entries, Word signs) {
    const Real d = f16_at(row, p.at) * 0.125f;
    const Levels levels = signed_levels(0x2b1908u, 0u, p);
    QuantGroup g = with_scales(odd_scale(d, first_scale), odd_scale(d, second_scale));
    UNROLLED (i, 8) g.codes[i] = iq2_codes(entries.at[i / 2], signs, i, levels.t0, levels.t2);
    return g;
}

// A factor; for each group, four indices and a word with its signs and its scale.
DECODER QuantGroup decode_iq2_xxs(QuantRow row, QuantPlace p) {
    const Word low = word_at(row, p.at + 2 + 8 * p.group), rest = word_at(row, p.at + 6 + 8 * p.group);
    return iq2_group(row, p, rest >> 28, rest >> 28, split_entries_of(row, kIq2XxsBook, 256, low, low, 1),
                     packed_signs(rest));
}

// A factor; for each eight columns, an index of nine bits below seven signs; a nibble for each 16 columns.
DECODER QuantGroup decode_iq2_xs(QuantRow row, QuantPlace p) {
    const Word first = word_at(row, p.at + 2 + 8 * p.group), second = word_at(row, p.at + 6 + 8 * p.group);
    const Word even = (first & 0xffffu) | second << 16, odd = first >> 16 | (second & 0xffff0000u);
    const Word scales = byte_at(row, p.at + 66 + p.group);
    return iq2_group(row, p, scales & 15u, scales >> 4,
                     entries_of(row, kIq2XsBook, 512, even & 0x01ff01ffu, odd & 0x01ff01ffu),
                     with_parity((even >> 9 & 0x007f007fu) | (odd >> 1 & 0x7f007f00u)));
}

// A factor; the indices' low bytes; the signs; the indices' high two bits; a nibble for each 16 columns.
DECODER QuantGroup decode_iq2_s(QuantRow row, QuantPlace p) {
    const Word low = word_at(row, p.at + 2 + 4 * p.group), high = byte_at(row, p.at + 66 + p.group);
    const Word scales = byte_at(row, p.at + 74 + p.group);
    return iq2_group(row, p, scales & 15u, scales >> 4, split_entries_of(row, kIq2SBook, 1024, low, high, 2),
                     word_at(row, p.at + 34 + 4 * p.group));
}

// Both kinds of IQ3 have the low bytes of eight indices for each group, after the factor.
DECODER QuantGroup iq3_group(Real scale, QuantRow row, QuantPlace p, int first, int count, Word high,
                             Word signs, Levels levels) {
    QuantGroup g = with_scale(scale);
    UNROLLED (part, 2) {
        const Word low = word_at(row, p.at + 2 + 8 * p.group + 4 * part);
        const FourWords entries = split_entries_of(row, first, count, low, high >> 4 * part, 1);
        UNROLLED (i, 4) g.codes[4 * part + i] = entries.at[i];
    }
    UNROLLED (i, 8) g.codes[i] = iq3_codes(g.codes[i], signs, i, levels.t0, levels.t1, levels.t2, levels.t3);
    return g;
}

// Then a word for each group, as in IQ2_XXS. The levels are 4 12 20 28 36 44 52 62.
DECODER QuantGroup decode_iq3_xxs(QuantRow row, QuantPlace p) {
    const Word rest = word_at(row, p.at + 66 + 4 * p.group);
    return iq3_group(odd_scale(f16_at(row, p.at) * 0.25f, rest >> 28), row, p, kIq3XxsBook, 256, rest,
                     packed_signs(rest), signed_levels(0x1c140c04u, 0x3e342c24u, p));
}

// Then the indices' ninth bits; the signs; a nibble for each group. The levels are the odd numbers up to 15.
DECODER QuantGroup decode_iq3_s(QuantRow row, QuantPlace p) {
    const Word scale = byte_at(row, p.at + 106 + p.group / 2) >> (p.group % 2 * 4) & 15u;
    return iq3_group(odd_scale(f16_at(row, p.at), scale), row, p, kIq3SBook, 512,
                     byte_at(row, p.at + 66 + p.group), word_at(row, p.at + 74 + 4 * p.group),
                     signed_levels(0x07050301u, 0x0f0d0b09u, p));
}

// The levels are -1, 0 and 1, plus an eighth; or less an eighth, for each eight columns whose bit is set.
// Those bits lie `stride` apart in `lowered`. The codes count eighths.
DECODER QuantGroup with_iq1_levels(QuantGroup g, QuantPlace p, FourWords entries, Word lowered, int stride) {
    UNROLLED (i, 8) g.codes[i] = iq1_codes(entries.at[i / 2], lowered, i / 2 * stride, i);
    return as_wanted(g, p);
}

// A factor; the indices' low bytes; for each group, their high three bits, a scale and the lowering bit.
DECODER QuantGroup decode_iq1_s(QuantRow row, QuantPlace p) {
    const Word low = word_at(row, p.at + 2 + 4 * p.group), rest = half_at(row, p.at + 34 + 2 * p.group);
    return with_iq1_levels(with_scale(odd_scale(f16_at(row, p.at) * 0.125f, rest >> 12 & 7u)), p,
                           split_entries_of(row, kIq1Book, 2048, low, rest, 3), rest >> 15, 0);
}

// The indices' low bytes; for each, its high three bits and a lowering bit; four times 16 bits, each with
// four scales of three bits and a nibble of the factor.
DECODER QuantGroup decode_iq1_m(QuantRow row, QuantPlace p) {
    const Word low = word_at(row, p.at + 4 * p.group), high = half_at(row, p.at + 32 + 2 * p.group);
    const Word first = word_at(row, p.at + 48), second = word_at(row, p.at + 52);
    const Real d = from_f16((first >> 12 & 0xfu) | (first >> 24 & 0xf0u) | (second >> 4 & 0xf00u) |
                            (second >> 16 & 0xf000u)) *
                   0.125f;
    const Word scales = (p.group < 4 ? first : second) >> (p.group / 2 % 2 * 16 + p.group % 2 * 6);
    return with_iq1_levels(with_scales(odd_scale(d, scales & 7u), odd_scale(d, scales >> 3 & 7u)), p,
                           split_entries_of(row, kIq1Book, 2048, low, high, 4), high >> 3, 4);
}

// ---- Any of them

DECODER QuantPlace place_of(int group, int block_cols, int block_bytes, uint bias, bool is_signed) {
    const uint groups = uint(block_cols / kGroupCols);
    const QuantPlace p = {int(uint(group) / groups) * block_bytes, int(uint(group) % groups), bias,
                          is_signed};
    return p;
}

// The group that begins at column 32 `group`, in the Format of that number.
DECODER QuantGroup decode_group(int format, QuantRow row, int group, bool is_signed) {
    switch (format) {
#define DECODE(name, number, text, id, cols, bytes, bias, top, scales, minimums) \
    case number:                                                                 \
        return decode_##name(with_block_bytes(row, bytes),                       \
                             place_of(group, cols, bytes, uint(bias), is_signed));
        QUANTS(DECODE)
#undef DECODE
        default: return with_scale(from_bits(to_word(0u)));
    }
}
