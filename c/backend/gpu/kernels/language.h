// The kernels in this folder are written in the C that CUDA, HIP and GLSL have in common. This file has what
// a declaration needs, and device.h what a function needs. docs/extending.md explains both.
#ifndef SPILLWAY_KERNELS_LANGUAGE_H
#define SPILLWAY_KERNELS_LANGUAGE_H

#ifdef __cplusplus
#include "device/op.h"
#define NAMESPACE_BEGIN namespace spillway {
#define NAMESPACE_END }
// NOLINTNEXTLINE(bugprone-macro-parentheses): they are types
#define POINTER(Name, Type, alignment) using Name = Type*
#define AT(pointer, index) (pointer)[index]
#define AT_OR(Pointer, pointer, index, otherwise) ((pointer) ? (pointer)[index] : (otherwise))
#define ARGUMENTS(Name) struct Name
#define IN(Arguments) const Arguments&
#define ENUMERATOR(Type, name, original, value) \
    constexpr Type name = Type::original;       \
    static_assert(int(name) == (value))
namespace spillway {
using Flag = uint32_t;  // a bool of the size that GLSL gives it
}
#else
#include "backend/gpu/vulkan/language.glsl"
#endif

#include "format/decode.h"

#define IS_SET(pointer) (uint64_t(pointer) != 0ul)

NAMESPACE_BEGIN

// Pointers add and cast as in C, and AT(p, i) is p[i]. AT_OR has another value for a null pointer.
POINTER(Address, uint8_t, 1);
POINTER(Halves, uint16_t, 2);
POINTER(Words, uint, 4);
POINTER(Ints, int, 4);
POINTER(Floats, float, 4);
POINTER(Longs, int64_t, 8);

ENUMERATOR(Format, kF32, f32, 0);
ENUMERATOR(Format, kF16, f16, 1);
ENUMERATOR(Format, kBf16, bf16, 2);
ENUMERATOR(Format, kMxfp4, mxfp4, 3);
ENUMERATOR(Format, kFp8, fp8, 4);
ENUMERATOR(Format, kQ8, q8, 5);
ENUMERATOR(Format, kQ4, q4, 6);
ENUMERATOR(Format, kMxfp8, mxfp8, 7);
ENUMERATOR(Format, kNvfp4, nvfp4, 26);

ENUMERATOR(Terms, kSingles, singles, 1);
ENUMERATOR(Terms, kPairs, pairs, 2);
ENUMERATOR(Terms, kBlockPairs, block_pairs, 3);
ENUMERATOR(Terms, kIntegerGroups, integer_groups, 4);

ENUMERATOR(Scoring, kSigmoid, sigmoid, 0);
ENUMERATOR(Scoring, kSoftmax, softmax, 1);

// Launches come in levels, and those of one level do not depend on each other. Where kernels can overlap,
// a level's first starts early and waits for the previous kernel before it reads what that level wrote; only
// then may the next start, which need not wait. Every kernel's arguments begin with this.
struct LaunchOrder {
    Flag waits;
};

// Once a whole grid has written its results, a word in pinned memory gets `value`.
struct Signal {
    Words word;  // by the host's address; null for none
    Words finished_blocks;
    uint value;
};

NAMESPACE_END
#endif
