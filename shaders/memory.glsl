// Pointers. No shader here binds a descriptor or uses a subgroup operation, so neither the size of a storage
// buffer nor that of a subgroup matters.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require

#include "interface.h"

#define UNROLLED(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)
#define POINTER(Name, Type, alignment, access) \
    layout(buffer_reference, std430, buffer_reference_align = alignment) access buffer Name { Type at[]; }

POINTER(Bytes, uint8_t, 1, readonly);
POINTER(Halves, uint16_t, 2, readonly);
POINTER(Words, uint, 4, readonly);
POINTER(Floats, float, 4, readonly);
POINTER(Addresses, uint64_t, 8, readonly);
POINTER(Vectors, uvec4, 16, readonly);
POINTER(OutFloats, float, 4, writeonly);
POINTER(OutPairs, uvec2, 8, writeonly);
POINTER(OutVectors, uvec4, 16, writeonly);

uint64_t locate(uint64_t pages, uint64_t offset) {
    return Addresses(pages).at[uint(offset >> kPageBits)] + (uint(offset) & (1u << kPageBits) - 1u);
}

uint64_t locate_row(uint64_t pages, Rows rows, uint row) {
    return locate(pages, rows.offset + rows.stride_bytes * row);
}
