// kernels/language.h in GLSL. A kernel binds no descriptor: its arguments and all that they name are reached by
// address, so the size of a storage buffer does not matter. In the layout std430, structs of scalars lie as in C.
#extension GL_EXT_buffer_reference2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_shuffle : require
#ifdef INTEGER_DOT
#extension GL_EXT_spirv_intrinsics : require
#endif
#ifdef COOPERATIVE_MATRIX
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#pragma use_vulkan_memory_model
#endif

#define NAMESPACE_BEGIN
#define NAMESPACE_END
#define POINTER(Name, Type, alignment) \
    layout(buffer_reference, std430, buffer_reference_align = alignment) buffer Name { Type value; }
#define AT(pointer, index) ((pointer) + (index)).value
// Lavapipe makes the loads of a short branch even if no thread takes it, so this one reads something in any case.
#define AT_OR(Pointer, pointer, index, otherwise) \
    mix(otherwise, (IS_SET(pointer) ? (pointer) + (index) : Pointer(dispatch.arguments)).value, IS_SET(pointer))
#define ARGUMENTS(Name) layout(buffer_reference, std430, buffer_reference_align = 8) restrict readonly buffer Name
#define IN(Arguments) Arguments
#define ENUMERATOR(Type, name, original, value) const int name = value
#define Flag bool
#define Format int
#define Terms int
#define Scoring int

// A dispatch has a limit on its blocks, so it may be only a part of the grid.
layout(push_constant) uniform Dispatch {
    uint64_t arguments;
    int first_block_x, blocks_x;
    uint zero;
} dispatch;

struct Activation {
    float gate_cap, up_cap, limit;
};
