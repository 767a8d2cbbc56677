#version 460
#extension GL_GOOGLE_include_directive : require
// Makes the input rows of a matmul. A thread has eight columns, so four neighbours hold a group of 32.
#include "memory.glsl"

layout(local_size_x = kThreads) in;
layout(push_constant) uniform Arguments { PrepareArguments a; };

shared uint largest_bits[kThreads];

// The built-in tanh may be wrong in the fourth digit, and the exponential form cancels near zero.
vec4 soft_cap(vec4 value, float cap) {
    if (cap == 0.0) return value;
    const vec4 x = value / cap, s = x * x;
    const vec4 series = 1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    return mix(cap * (1.0 - 2.0 / (exp(2.0 * x) + 1.0)), value * series, lessThan(s, vec4(0.0625)));
}

// As Activation in device/job.h. Selecting, unlike min and max, keeps a NaN.
vec4 activate(vec4 g, vec4 u) {
    if (a.limit != 0.0) {
        const vec4 limit = vec4(a.limit);
        g = mix(g, limit, greaterThan(g, limit));
        u = mix(u, sign(u) * limit, greaterThan(abs(u), limit));
    }
    return soft_cap(g, a.gate_cap) / (1.0 + exp(-g)) * soft_cap(u, a.up_cap);
}

vec4 load(Rows rows, uint row, uint col) {
    return uintBitsToFloat(Vectors(locate_row(a.pages, rows, row)).at[col / 4u]);
}

vec4 four_values(uint row, uint col) {
    if (col >= a.cols) return vec4(0.0);
    vec4 values = load(a.x, row, col);
    if (a.up.stride_bytes != 0u) values = activate(values, load(a.up, row, col));
    return mix(vec4(0.0), values, lessThan(col + uvec4(0u, 1u, 2u, 3u), uvec4(a.cols)));
}

// Comparing magnitudes as integers keeps a NaN.
float largest_in_group(vec4 low, vec4 high) {
    const uint thread = gl_LocalInvocationIndex;
    const uvec4 bits = max(floatBitsToUint(low) & 0x7fffffffu, floatBitsToUint(high) & 0x7fffffffu);
    largest_bits[thread] = max(max(bits.x, bits.y), max(bits.z, bits.w));
    barrier();
    uint largest = 0u;
    UNROLLED(i, 4u) largest = max(largest, largest_bits[thread ^ i]);
    barrier();
    return uintBitsToFloat(largest);
}

uint round_to_bytes(vec4 values) {
    const uvec4 bytes = (uvec4(ivec4(roundEven(values))) & 255u) << uvec4(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

void main() {
    const uint col = gl_GlobalInvocationID.x * 8u;
    for (uint row = gl_WorkGroupID.y; row < a.rows; row += gl_NumWorkGroups.y) {
        const uint64_t prepared = locate_row(a.pages, a.prepared, row);
        const vec4 low = four_values(row, col), high = four_values(row, col + 4u);
        const float largest = largest_in_group(low, high);
        if (col >= a.padded_cols) continue;
        if (a.form == kAsFloats) {
            OutVectors(prepared).at[col / 4u] = floatBitsToUint(low);
            OutVectors(prepared).at[col / 4u + 1u] = floatBitsToUint(high);
            continue;
        }
        const float inverse = largest > 1e-30 ? 127.0 / largest : 0.0;
        const bool split = a.form == kAsSplitBytes;
        OutPairs(prepared).at[col / 8u] = uvec2(round_to_bytes((split ? vec4(low.xz, high.xz) : low) * inverse),
                                                round_to_bytes((split ? vec4(low.yw, high.yw) : high) * inverse));
        if (col % 32u == 0u) OutFloats(prepared).at[a.padded_cols / 4u + col / 32u] = largest * (1.0 / 127.0);
    }
}
