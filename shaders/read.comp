#version 460
#extension GL_GOOGLE_include_directive : require
// Only reads, to measure how fast that can go.
#include "memory.glsl"

layout(local_size_x = kThreads) in;
layout(push_constant) uniform Arguments { ReadArguments a; };

void main() {
    const uint first = gl_WorkGroupID.x * (kReadBytes / 16u) + gl_LocalInvocationIndex;
    uvec4 seen = uvec4(0u);
    UNROLLED(i, kReadBytes / 16u / kThreads) seen |= Vectors(a.address).at[first + i * kThreads];
    if (seen == uvec4(0u)) OutFloats(a.address).at[0] = 1.0;  // never, but the compiler cannot know
}
