#version 460
#extension GL_GOOGLE_include_directive : require
// Brings a job's tables from host memory. Unlike a transfer command, it runs beside other shaders.
#include "memory.glsl"

layout(local_size_x = kThreads) in;
layout(push_constant) uniform Arguments { CopyArguments a; };

void main() {
    const uint i = gl_GlobalInvocationID.x;
    if (i < a.words) OutVectors(a.to).at[i] = Vectors(a.from).at[i];
}
