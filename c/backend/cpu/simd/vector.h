// Loads, stores and reductions on top of an instruction set's primitives, whose isa_*.h is included first.
#pragma once

#include <cstddef>
#include <utility>

#include "backend/cpu/kernels.h"

// Tiles must live in registers, which takes loops unrolled and helpers inlined.
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < int(count); i++)  // NOLINT
#define INLINE [[gnu::always_inline]] inline

namespace spillway {
namespace {

using Bits = uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t pieces(int64_t n, int64_t size) { return (n + size - 1) / size; }
constexpr int64_t round_up_to(int64_t n, int64_t size) { return pieces(n, size) * size; }

INLINE bool is_amd() {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints shift_left(Ints x, int bits) { return Ints(Bits(x) << bits); }

INLINE Ints lane_numbers() {
    Ints lanes = {};
    UNROLLED (i, kLanes) lanes[i] = i;
    return lanes;
}

template <class V = Floats>
INLINE V load(const void* p) {
    V v;
    __builtin_memcpy(&v, p, sizeof v);
    return v;
}

// The first `count` lanes, or all of them; the rest read as zero.
INLINE Floats load(const float* p, int64_t count) {
    if (count >= kLanes) return load(p);
    Floats v = {};
    if (count > 0) __builtin_memcpy(&v, p, size_t(count) * sizeof(float));
    return v;
}

INLINE void store(float* p, Floats v, int64_t count = kLanes) {
    if (count >= kLanes) {
        __builtin_memcpy(p, &v, sizeof v);
    } else if (count > 0) {
        size_t bytes = size_t(count) * sizeof(float);
        asm("" : "+r"(bytes));  // or g++ 14 warns of a copy that is too long
        __builtin_memcpy(p, &v, bytes);
    }
}

// Within each four lanes, transposes the 4 x 4 matrix whose rows are v[0..3].
INLINE void transpose_quads(Ints v[4]) {
    const Ints a = zip_low(v[0], v[2]), b = zip_high(v[0], v[2]);
    const Ints c = zip_low(v[1], v[3]), d = zip_high(v[1], v[3]);
    v[0] = zip_low(a, c);
    v[1] = zip_high(a, c);
    v[2] = zip_low(b, d);
    v[3] = zip_high(b, d);
}

// Of kLanes rows that lie `stride` bytes apart: lane r of words[j] is the j-th 32-bit word of row r.
INLINE void load_transposed(Ints words[4], const void* rows, int64_t stride) {
    UNROLLED (i, 4) words[i] = load_quads(static_cast<const uint8_t*>(rows) + i * stride, 4 * stride);
    transpose_quads(words);
}

// The sum of each vector's lanes. All four are added in the same order.
INLINE Quad sum_lanes(Floats a, Floats b, Floats c, Floats d) {
    const auto halve = [](Floats x, Floats y) {
        return Floats(zip_low(Ints(x), Ints(y))) + Floats(zip_high(Ints(x), Ints(y)));
    };
    return fold_quads(halve(halve(a, c), halve(b, d)));
}

INLINE float sum_lanes(Floats x) {
    const Quad q = fold_quads(x);
    return (q[0] + q[2]) + (q[1] + q[3]);
}

// A nibble stands for a whole number. It is looked up with a bias, because byte dot products want one side
// unsigned.
template <Format F>
constexpr int kCodeBias = F == Format::q4 ? 32 : 12;

template <Format F>
INLINE Ints biased_codes(Ints nibbles) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
    constexpr Bytes kValues = []<int... I>(std::integer_sequence<int, I...>) {
        return Bytes{uint8_t((F == Format::q4 ? q4_level(I % 16) : e2m1_doubled(I % 16)) + kCodeBias<F>)...};
    }
    (std::make_integer_sequence<int, sizeof(Ints)>{});
    return lookup(Ints(kValues), nibbles);
}

struct Row {  // of a Weight
    const uint8_t *codes, *scales;
};

template <Format F>
INLINE Row row_of(const Weight& w, int64_t row) {
    return {w.codes + row * code_bytes(F, w.cols), w.scales + scale_row(F, w, row) * scale_bytes(F, w.cols)};
}

template <Format F>
INLINE Row from_column(Row row, int64_t col) {
    if constexpr (has_groups(F))
        return {row.codes + (col >> has_nibbles(F)),
                row.scales + uint64_t(col) / kGroupCols * scale_bytes(F, 1)};
    if constexpr (F == Format::fp8) return {row.codes + col, row.scales + uint64_t(col) / kBlockSide * 4};
    return {row.codes + code_bytes(F, col), nullptr};
}

// Lanes of 16 bits, each with an e4m3 code in its high byte, become f16 values that are 256 times too small.
template <class Shorts>
INLINE Shorts e4m3_as_f16(Shorts codes) {
    return codes >> 1 & int16_t(0xbf80);
}

template <Format F>
constexpr bool kHasE4m3 = F == Format::fp8 || F == Format::mxfp8;

// 256 e8m0(s). From a table it is broadcast as it is loaded, and takes no shuffle.
struct GrownScales {
    float of[256];
};
constexpr GrownScales kGrownScales = [] {
    GrownScales scales = {};
    for (int s = 1; s < 256; s++) scales.of[s] = __builtin_bit_cast(float, int32_t(least(s + 8, 255)) << 23);
    return scales;
}();

// One vector of such f16 values, under the row's first scale.
template <Format F, class Shorts>
INLINE Floats scaled_fp8(const Shorts& halves, int vector, Row row) {
    return widen_f16(reinterpret_cast<const uint8_t*>(&halves) + vector * 2 * kLanes) *
           (F == Format::fp8 ? 256 * float_at(row.scales) : kGrownScales.of[*row.scales]);
}

// The first kLanes weights of a row.
template <Format F>
INLINE Floats load_weights(Row row) {
    if constexpr (F == Format::f32) return load(row.codes);
    if constexpr (F == Format::f16) return widen_f16(row.codes);
    if constexpr (F == Format::bf16) return Floats(shift_left(widen_u16(row.codes), 16));
    if constexpr (kHasE4m3<F>) {
        using Codes = uint8_t __attribute__((vector_size(kLanes)));
        using Wide = uint16_t __attribute__((vector_size(2 * kLanes)));
        using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
        return scaled_fp8<F>(e4m3_as_f16(Shorts(__builtin_convertvector(load<Codes>(row.codes), Wide) << 8)),
                             0, row);
    }
    if constexpr (F == Format::q8) return to_floats(widen_i8(row.codes)) * bf16_at(row.scales);
    if constexpr (has_nibbles(F)) {
        int32_t words[2] = {};
        __builtin_memcpy(words, row.codes, kLanes / 2);
        const Ints lanes = lane_numbers(), word = lanes < 8 ? Ints{} + words[0] : Ints{} + words[1];
        const Floats whole = to_floats((biased_codes<F>(word >> (lanes & 7) * 4 & 15) & 255) - kCodeBias<F>);
        return F == Format::q4 ? whole * bf16_at(row.scales) : whole * 0.5f * e8m0(*row.scales);
    }
}

// A copy of the last columns of a row, padded with zeros to Cols, so that nothing past it is read.
template <Format F, int Cols>
struct PaddedRow {
    uint8_t codes[code_bytes(F, Cols)] = {};
    uint8_t scales[scale_bytes(F, Cols) + 1] = {};

    PaddedRow(Row from, int64_t cols) {
        __builtin_memcpy(codes, from.codes, size_t(code_bytes(F, cols)));
        if constexpr (scale_bytes(F, Cols) > 0)
            __builtin_memcpy(scales, from.scales, size_t(scale_bytes(F, cols)));
    }
    Row row() const { return {codes, scales}; }
};

}  // namespace
}  // namespace spillway
