#version 460
#extension GL_GOOGLE_include_directive : require
// Adds up each token's experts, straight into host memory.
#include "memory.glsl"

layout(local_size_x = kThreads) in;
layout(push_constant) uniform Arguments { SumArguments a; };

POINTER(Terms, Term, 8, readonly);

const uint kBatch = 8u;  // loads that are in flight together

void main() {
    const uint col = gl_GlobalInvocationID.x;
    if (col >= a.cols) return;
    for (uint row = gl_WorkGroupID.y; row < a.rows; row += gl_NumWorkGroups.y) {
        const uint end = (row + 1u) * a.top_k;
        const uint64_t sum = a.sum + uint64_t(row) * a.cols * 4u;
        precise float total = 0.0;
        if (a.continues != 0u) total = Floats(sum).at[col];
        for (uint first = row * a.top_k; first < end; first += kBatch) {
            Term terms[kBatch];
            float values[kBatch];
            UNROLLED(i, kBatch) terms[i] = Terms(a.terms).at[min(first + i, end - 1u)];
            UNROLLED(i, kBatch) {
                values[i] = 0.0;
                if (first + i < end && terms[i].address != 0u) values[i] = Floats(terms[i].address).at[col];
            }
            UNROLLED(i, kBatch) total = fma(terms[i].weight, values[i], total);
        }
        OutFloats(sum).at[col] = total;
    }
}
