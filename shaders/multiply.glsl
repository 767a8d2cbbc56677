// What both matmuls share. A thread loads a unit of a row, 16 or 32 bytes of codes, and decodes it into runs.
// A run is 8 floats or, with INTEGERS, 32 bytes and their scale; a token's inputs are runs too.
#extension GL_EXT_scalar_block_layout : require
#include "memory.glsl"

#include "format/decode.h"

const uint kF32 = 0u, kF16 = 1u, kBf16 = 2u, kMxfp4 = 3u, kFp8 = 4u, kQ8 = 5u, kQ4 = 6u;  // as Format

layout(constant_id = 0) const uint kFormat = kF32;
layout(constant_id = 1) const uint kLoad = kLoadVectors;

layout(push_constant) uniform Arguments { MultiplyArguments a; };

POINTER(Tiles, Tile, 8, readonly);
layout(buffer_reference, scalar, buffer_reference_align = 4) readonly buffer LooseVectors { uvec4 at[]; };

const bool kNibbles = kFormat == kMxfp4 || kFormat == kQ4;
#ifdef INTEGERS
const uint kRunCols = 32u, kUnitRuns = 1u, kUnitBytes = kNibbles ? 16u : 32u;
#else
const uint kRunCols = 8u, kUnitRuns = kNibbles ? 4u : kFormat == kFp8 || kFormat == kQ8 ? 2u : 1u;
const uint kUnitBytes = kFormat == kF32 ? 32u : 16u;
#endif
const uint kUnitCols = kUnitRuns * kRunCols;

struct Row {
    uint64_t codes, scales;
};

struct Run {
    uvec4 low, high;
    float scale;
};
#define Unit Run

// Past the end of the matrix, the last row again.
Row weight_row(Tile tile, uint row) {
    row = min(row, a.rows - 1u);
    const uint scale_row = kFormat == kFp8 ? (a.phase + row) / 128u : row;
    return Row(locate_row(a.pages, Rows(tile.codes, a.row_code_bytes), row),
               locate_row(a.pages, Rows(tile.scales, a.row_scale_bytes), scale_row));
}

// Likewise for the tokens of a tile.
uint64_t input_row(Tile tile, uint token) {
    const uint i = tile.first + min(token, tile.count - 1u);
    return locate_row(a.pages, a.x, a.token_of != 0u ? Words(a.token_of).at[i] : i);
}

uint row_units() { return (a.cols + kUnitCols - 1u) / kUnitCols; }

uvec4 load_codes(Row row, uint vector) {
    if (kLoad == kLoadVectors) return Vectors(row.codes).at[vector];
    if (kLoad == kLoadWords) return LooseVectors(row.codes).at[vector];
    uvec4 codes = uvec4(0u);
    [[dont_unroll]] for (uint i = vector * 16u; i < min(vector * 16u + 16u, a.row_code_bytes); i++)
        codes |= uvec4(equal(uvec4(i / 4u % 4u), uvec4(0u, 1u, 2u, 3u))) * uint(Bytes(row.codes).at[i])
                 << i % 4u * 8u;
    return codes;
}

float load_scale(Row row, uint col) {
    if (kFormat == kMxfp4) return e8m0(uint(Bytes(row.scales).at[col / 32u]));
    if (kFormat == kFp8) return Floats(row.scales).at[col / 128u];
    if (kFormat == kQ8 || kFormat == kQ4) return bf16(uint(Halves(row.scales).at[col / 32u]));
    return 1.0;
}

Unit load_unit(Row row, uint unit) {
    const uint vector = unit * (kUnitBytes / 16u);
    Unit loaded = Unit(load_codes(row, vector), uvec4(0u), load_scale(row, unit * kUnitCols));
    if (kUnitBytes == 32u) loaded.high = load_codes(row, vector + 1u);
    return loaded;
}

// The e2m1_doubled of eight nibbles at once, as bytes: the even columns, then the odd ones.
// The magnitudes 0 1 2 3 4 6 8 12 are the code, plus its low two bits if it exceeds 3, plus 2 for 7.
uvec2 e2m1_bytes(uint codes) {
    const uint extra = codes & (codes >> 2 & 0x11111111u) * 3u;
    const uint magnitudes = (codes & 0x77777777u) + extra + (extra & extra * 2u & 0x22222222u);
    const uint negative = (codes >> 3 & 0x11111111u) * 15u;
    const uvec2 m = uvec2(magnitudes, magnitudes >> 4), n = uvec2(negative, negative >> 4);
    return 0x80808080u + (m & ~n & 0x0f0f0f0fu) - (m & n & 0x0f0f0f0fu) ^ 0x80808080u;
}

shared uint q4_pairs[kFormat == kQ4 ? 256u : 1u];  // the two levels in a byte of codes

void fill_q4_pairs(uint threads) {
    if (kFormat != kQ4) return;
    for (uint i = gl_LocalInvocationIndex; i < 256u; i += threads)
        q4_pairs[i] = uint(q4_level(i) & 255 | (q4_level(i >> 4) & 255) << 8);
    barrier();
}

uvec2 nibble_bytes(uint codes) {
    if (kFormat == kMxfp4) return e2m1_bytes(codes);
    return uvec2(q4_pairs[codes & 255u] | q4_pairs[codes >> 8 & 255u] << 16,
                 q4_pairs[codes >> 16 & 255u] | q4_pairs[codes >> 24] << 16);
}

// Decoding leaves out a power of two, which the finished sum gets instead.
float finished(float sum) { return sum * (kFormat == kMxfp4 ? 0.5 : kFormat == kFp8 ? 256.0 : 1.0); }

#ifdef INTEGERS

// OpSDot on packed bytes, spelled out because GL_EXT_integer_dot_product needs a much newer compiler.
#extension GL_EXT_spirv_intrinsics : require
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int byte_dot(uint w, uint x, spirv_literal int packing);

Run decode(Unit unit, uint run) {
    if (!kNibbles) return unit;
    return Run(uvec4(nibble_bytes(unit.low.x), nibble_bytes(unit.low.y)),
               uvec4(nibble_bytes(unit.low.z), nibble_bytes(unit.low.w)), unit.scale);
}

Run load_input(uint64_t x, uint run) {
    return Run(Vectors(x).at[2u * run], Vectors(x).at[2u * run + 1u], Floats(x).at[a.padded_cols / 4u + run]);
}

float accumulate(float sum, Run w, Run x) {
    int total = 0;
    UNROLLED(i, 4u) total += byte_dot(w.low[i], x.low[i], 0);
    UNROLLED(i, 4u) total += byte_dot(w.high[i], x.high[i], 0);
    precise float result = fma(float(total), w.scale * x.scale, sum);
    return result;
}

#else

vec4 widen_bytes(uint bytes) { return vec4(ivec4(bytes) << ivec4(24, 16, 8, 0) >> 24); }

vec4 widen_halves(uvec2 halves) {
    if (kFormat == kF16) return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
    return vec4(bf16(halves.x), uintBitsToFloat(halves.x & 0xffff0000u), bf16(halves.y),
                uintBitsToFloat(halves.y & 0xffff0000u));
}

// Two codes at a time become halves, as e4m3 in decode.h says.
vec4 widen_e4m3(uint codes) {
    const uvec2 high_bytes = uvec2(codes << 8, codes);
    const uvec2 halves = high_bytes & 0x80008000u | high_bytes >> 1 & 0x3f803f80u;
    return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)).xzyw;
}

Run float_run(vec4 low, vec4 high, float scale) {
    precise vec4 scaled_low = low * scale, scaled_high = high * scale;
    return Run(floatBitsToUint(scaled_low), floatBitsToUint(scaled_high), 1.0);
}

Run decode(Unit unit, uint run) {
    if (kFormat == kF32) return unit;
    if (kFormat == kF16 || kFormat == kBf16)
        return Run(floatBitsToUint(widen_halves(unit.low.xy)), floatBitsToUint(widen_halves(unit.low.zw)), 1.0);
    const uvec2 bytes = kNibbles ? nibble_bytes(unit.low[run]) : run == 0u ? unit.low.xy : unit.low.zw;
    if (kFormat == kFp8) return float_run(widen_e4m3(bytes.x), widen_e4m3(bytes.y), unit.scale);
    const vec4 u = widen_bytes(bytes.x), v = widen_bytes(bytes.y);
    if (kFormat == kMxfp4) return float_run(vec4(u.x, v.x, u.y, v.y), vec4(u.z, v.z, u.w, v.w), unit.scale);
    return float_run(u, v, unit.scale);
}

Run load_input(uint64_t x, uint run) { return Run(Vectors(x).at[2u * run], Vectors(x).at[2u * run + 1u], 1.0); }

float accumulate(float sum, Run w, Run x) {
    precise float result = sum;
    UNROLLED(i, 4u) result = fma(uintBitsToFloat(w.low[i]), uintBitsToFloat(x.low[i]), result);
    UNROLLED(i, 4u) result = fma(uintBitsToFloat(w.high[i]), uintBitsToFloat(x.high[i]), result);
    return result;
}

#endif
