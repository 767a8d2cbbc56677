// The intrinsics of kernels/device.h in GLSL, and the form that a kernel takes there. cuda/intrinsics.h says what
// each is for. The constants from 100 on describe the device; pipelines.cpp sets them.
#define DEVICE
#define DEVICE_CODE_BEGIN
#define DEVICE_CODE_END
#define OUT_OF_LINE
#define JOIN_TOKENS(a, b) a##b
#define JOIN(a, b) JOIN_TOKENS(a, b)
#define UNROLLED(i, count) [[unroll]] for (int i = 0; i < (count); i++)
#define UNROLLED_TWICE [[dont_unroll]]  // there is no such hint, and whole loops take too many registers
#define ROLLED [[dont_unroll]]
#define ATOMIC_ADD atomicAdd
#define SHARED shared
#define BLOCK_SHARED(Type, name, count) shared Type name[count]
#define INFINITY uintBitsToFloat(0x7f800000u)
#define SPILLWAY_NVIDIA 0

layout(local_size_x_id = 100) in;
layout(constant_id = 101) const int kSubgroupSize = 32;
layout(constant_id = 102) const bool kFusesFma = true;

#define KERNEL_BEGIN(name, Type) Type a; Type own_arguments() { return Type(dispatch.arguments); }
#define CONSTANT(index, Type, name) layout(constant_id = index) const Type name = Type(1)
#define LAUNCH_BOUNDS(threads, blocks) const int kMostThreads = threads
#define KERNEL_END void main() { a = own_arguments(); run(); }

// A warp is a subgroup, or a part of one.
const int kWarpSize = kSubgroupSize < 32 ? kSubgroupSize : 32;
const int kWarpsPerLane = (512 / kWarpSize + kWarpSize - 1) / kWarpSize;
const bool kStartsEarly = false, kPrefetches = true, kSplitsNibbles = true;

int thread_index() { return int(gl_LocalInvocationID.x); }
int thread_count() { return int(gl_WorkGroupSize.x); }
int block_x() { return dispatch.first_block_x + int(gl_WorkGroupID.x); }
int block_y() { return int(gl_WorkGroupID.y); }
int block_z() { return int(gl_WorkGroupID.z); }
int grid_x() { return dispatch.blocks_x; }
int grid_y() { return int(gl_NumWorkGroups.y); }

void memory_barrier() {
    groupMemoryBarrier();
    barrier();
}

shared uint has_vote;

bool block_any(bool vote) {
    if (thread_index() == 0) has_vote = 0u;
    barrier();
    if (vote) has_vote = 1u;
    barrier();
    return has_vote != 0u;
}

#define exchange(value, mask) subgroupShuffleXor(value, uint(mask))

// Barriers stand between the levels of launches, and the queue tells the host when a kernel has ended.
void await_inputs() {}
void raise_signal(Signal signal) {}
void is_global(Address p) {}

// ---- Arithmetic. The pipeline forbids its compiler to contract or reorder any of it.

// a + b, and what rounding took from it.
vec2 two_sum(float a, float b) {
    const float sum = a + b, part = sum - a;
    return vec2(sum, (a - (sum - part)) + (b - part));
}

float high_bits(float x) { return uintBitsToFloat((floatBitsToUint(x) + 0x800u) & 0xfffff000u); }

// Vulkan allows fma to round twice. Where it does, the product is split exactly, and the small terms are added
// with rounding to odd, which leaves the last addition all that it needs (Boldo and Melquiond, 2008).
float fused(float a, float b, float c) {
    if (kFusesFma) return fma(a, b, c);
    const float product = a * b, a_high = high_bits(a), a_low = a - a_high, b_high = high_bits(b), b_low = b - b_high;
    const float lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low;
    const vec2 large = two_sum(c, product), small = two_sum(large.y, lost);
    uint bits = floatBitsToUint(small.x);
    if (small.y != 0.0 && (bits & 1u) == 0u) bits += (small.y > 0.0) == (small.x > 0.0) ? 1u : ~0u;
    return (floatBitsToUint(large.x) & 0x7f800000u) == 0x7f800000u ? large.x : large.x + uintBitsToFloat(bits);
}

// Vulkan's own division may be wrong by a few units, which the remainder corrects.
float exact_divide(float a, float b) {
    const float guess = 1.0 / b, inverse = fused(guess, fused(-b, guess, 1.0), guess), first = a * inverse;
    if ((floatBitsToUint(first) & 0x7f800000u) == 0x7f800000u) return a * guess;
    const float second = fused(fused(-b, first, a), inverse, first);
    return fused(fused(-b, second, a), inverse, second);
}

float quick_divide(float a, float b) { return a / b; }
#define quick_cos cos
#define quick_sin sin

// Near 1, log is only good to a fixed number of places. There this is the series of 2 atanh(x / (2 + x)).
float log_one_plus(float x) {
    const float s = x / (2.0 + x), square = s * s;
    const float series = fma(fma(fma(fma(square, 1.0 / 9.0, 1.0 / 7.0), square, 0.2), square, 1.0 / 3.0), square, 1.0);
    return x < 0.5 ? 2.0 * s * series : log(1.0 + x);
}

uint f16_pair(float low, float high) { return packHalf2x16(vec2(low, high)); }

uvec4 scale_f16(uvec4 pairs, uint factor) {
    UNROLLED (i, 4) {
#ifdef COOPERATIVE_MATRIX
        pairs[i] = packFloat2x16(unpackFloat2x16(pairs[i]) * unpackFloat2x16(factor * 0x10001u));
#else
        pairs[i] = packHalf2x16(unpackHalf2x16(pairs[i]) * unpackHalf2x16(factor).x);
#endif
    }
    return pairs;
}

float dot_f16(uint a, uint b, float sum) {
    const vec2 left = unpackHalf2x16(a), right = unpackHalf2x16(b);
    return fma(left.y, right.y, fma(left.x, right.x, sum));
}

#ifdef INTEGER_DOT
// OpSDot, by its number, since older compilers have no name for it.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(uint a, uint b, spirv_literal int packing);

int dot_int8(uint a, uint b, int sum) { return sum + packed_dot(a, b, 0); }
#else
int dot_int8(uint a, uint b, int sum) {
    UNROLLED (i, 4)
        sum += bitfieldExtract(int(a), 8 * i, 8) * bitfieldExtract(int(b), 8 * i, 8);
    return sum;
}
#endif

// ---- Memory

layout(buffer_reference, std430, buffer_reference_align = 16) restrict readonly buffer WeightVector { uvec4 value; };
layout(buffer_reference, std430, buffer_reference_align = 4) volatile buffer FreshInt { int value; };
layout(buffer_reference, std430, buffer_reference_align = 8) volatile buffer FreshLong { int64_t value; };

// A load whose value is not used, and so not waited for.
void prefetch(Address p) { const int unused = FreshInt(p).value; }

uint zero_after(uint loaded) { return loaded & dispatch.zero; }

#define load_once(p) (WeightVector(p).value + 0u)
#define load_fresh(p) (FreshInt(p).value + 0)
#define load_fresh_long(p) (FreshLong(p).value + 0l)
