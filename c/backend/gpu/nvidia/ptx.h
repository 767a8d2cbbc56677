// Wrappers for PTX instructions. They need compute capability 8.0, or 9.0 where marked.
//
// A warp holds a matrix in fragments. With g = lane / 4 and q = lane % 4, and two 16-bit values a word:
//   A [16, 16]: words of rows g, g + 8, g, g + 8, at columns 2q, 2q, 2q + 8, 2q + 8
//   B [8, 16]:  words of row g, at columns 2q and 2q + 8
//   C [16, 8]:  floats (g, 2q), (g, 2q + 1), (g + 8, 2q), (g + 8, 2q + 1)
#pragma once

namespace spillway {

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Tells the compiler that a store through p cannot change shared memory.
DEVICE void is_global(const void* p) { __builtin_assume(__isGlobal(p)); }

// The value must have been computed by here.
DEVICE void pin(uint& value) { asm volatile("" : "+r"(value)); }

DEVICE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// For weights that are read once. They are the first to leave the L2 cache, or else they would push out
// the code and the activations of the small kernels, which would then wait for memory at every step.
DEVICE uint64_t leaving_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE uvec4 load_once(const uint8_t* p) {
    uvec4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(p), "l"(leaving_first()));
    return v;
}

// Nibble i of `selector` picks byte i from the eight of a and b; its bit 3 asks for the byte's sign instead.
DEVICE uint pick_bytes(uint a, uint b, uint selector) {
    uint picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "r"(selector));
    return picked;
}

// sum + the dot product of four signed bytes.
DEVICE int dot_int8(uint a, uint b, int sum) { return __dp4a(int(a), int(b), sum); }

// Spins until the host has set the flag. What the host wrote before that can then be read.
DEVICE void await_flag(const volatile uint32_t* flag) {
    uint value = 0;
    while (value == 0) asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
}

// a b + c, rounded once.
DEVICE uint fma_bf16_pairs(uint a, uint b, uint c) {
    uint result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

DEVICE uint multiply_f16_pairs(uint a, uint b) {
    uint result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE uint f16_pair(float low, float high) {
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE uint bf16_pair(float low, float high) {
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// 1 / (1 + 2^x), to about a millionth.
DEVICE float quick_logistic(float x) {
    asm("{ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;}" : "+f"(x));
    return x;
}

// C += A B^T
#define SPILLWAY_MMA(kind)                                                                              \
    asm("mma.sync.aligned." kind ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

DEVICE void mma_bf16(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    SPILLWAY_MMA("m16n8k16.row.col.f32.bf16.bf16");
}

DEVICE void mma_f16(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    SPILLWAY_MMA("m16n8k16.row.col.f32.f16.f16");
}

// A word is a float, whose lowest 13 bits do not count. So A and B are half as wide.
DEVICE void mma_tf32(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    SPILLWAY_MMA("m16n8k8.row.col.f32.tf32.tf32");
}

// From compute capability 8.9 on. A word has four e4m3 values, so A and B are twice as wide.
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
constexpr bool kHasFp8Cores = true;
DEVICE void mma_fp8(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    SPILLWAY_MMA("m16n8k32.row.col.f32.e4m3.e4m3");
}
#else
constexpr bool kHasFp8Cores = false;
DEVICE void mma_fp8(float (&)[4], const uint (&)[4], uint, uint) { __trap(); }
#endif

// The launch's `shared_bytes`.
DEVICE uint8_t* shared_memory() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return memory;
}

DEVICE uint shared_address(const void* p) { return uint(__cvta_generic_to_shared(p)); }

// Four [8, 8] matrices from shared memory. Lane 8i + r gives row r of matrix i; word i gets (g, 2q) of
// matrix i, or of its transpose.
DEVICE uint4 load_matrices(const uint8_t* row) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(row)));
    return v;
}

DEVICE uint4 load_transposed_matrices(const uint8_t* row) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(row)));
    return v;
}

// A copy to shared memory, in the background. Copies are awaited in the groups that `commit_copies` ends. The
// condition is a predicate, since a branch would keep Hopper's matmuls from overlapping.
#define SPILLWAY_COPY(how, bytes)                                           \
    asm volatile("{.reg .pred on; setp.ne.u32 on, %3, 0; @on cp.async." how \
                 " [%0], [%1], %2;}" ::"r"(shared_address(to)),             \
                 "l"(from), "n"(bytes), "r"(uint(is_wanted))                \
                 : "memory")

DEVICE void start_copy(uint8_t* to, const uint8_t* from, bool is_wanted = true) {
    SPILLWAY_COPY("cg.shared.global", 16);
}

// For weights whose neighbours are needed next.
DEVICE void start_copy_ahead(uint8_t* to, const uint8_t* from, bool is_wanted) {
    SPILLWAY_COPY("cg.shared.global.L2::256B", 16);
}

// Through the L1 cache, for what other warps read too.
template <int kBytes>
DEVICE void start_cached_copy(uint8_t* to, const uint8_t* from, bool is_wanted = true) {
    SPILLWAY_COPY("ca.shared.global", kBytes);
}

// If part of the address is the same for the whole warp, ptxas 13.0 may make an illegal instruction of this.
// Merging it with the source's low bits, which are zero, hides that part.
DEVICE void start_copy_once(uint8_t* to, const uint8_t* from) {
    const uint address = shared_address(to) | uint(uintptr_t(from)) % 16;
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(from), "l"(leaving_first())
                 : "memory");
}

// As __syncthreads, but warps may call it from different places.
DEVICE void meet_anywhere() { asm volatile("bar.sync 0;" ::: "memory"); }

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroups = false;
#else
constexpr bool kHasWarpgroups = true;
#define SPILLWAY_WARPGROUPS
// Hopper: four warps multiply their A fragments with one B in shared memory, in the background.

// Makes this thread's writes to shared memory visible to such matmuls.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kGroupsLeft>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// Keeps the compiler from moving the use of a register across the calls above.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// B's rows lie 128 bytes apart, from a multiple of 1024, with their 16-byte pieces at piece ^ row % 8.
// Only a transposed B has rows of more than 128 bytes, whose parts lie `part_bytes` apart.
DEVICE uint64_t swizzled_matrix(const uint8_t* first, uint part_bytes = 16) {
    return uint64_t(shared_address(first) >> 4 & 0x3fff) | uint64_t(part_bytes >> 4) << 16 |
           uint64_t(64) << 32 | uint64_t(1) << 62;
}

#define SPILLWAY_C4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SPILLWAY_C16(i) SPILLWAY_C4(i), SPILLWAY_C4(i + 1), SPILLWAY_C4(i + 2), SPILLWAY_C4(i + 3)

// clang-format off
#define SPILLWAY_16_SUMS "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SPILLWAY_32_SUMS SPILLWAY_16_SUMS ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPILLWAY_64_SUMS SPILLWAY_32_SUMS ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                                          ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPILLWAY_WGMMA(kind, sums, operands, transposes) \
    "{.reg .pred add; setp.eq.u32 add, 0, 0; wgmma.mma_async.sync.aligned." kind " {" sums "}, " operands ", add, 1, 1" transposes ";}"

// C += A B^T for so many rows of B, in BF16, F16 or FP8.
#define SPILLWAY_WARPGROUP_MMA(rows, sums, operands, ...)                                                   \
    template <Format kOperands>                                                                             \
    DEVICE void warpgroup_mma(float (&c)[rows / 8][4], const uint (&a)[4], uint64_t b) {                    \
        if constexpr (kOperands == Format::fp8)                                                             \
            asm volatile(SPILLWAY_WGMMA("m64n" #rows "k32.f32.e4m3.e4m3", sums, operands, "")               \
                         : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));               \
        else if constexpr (kOperands == Format::f16)                                                        \
            asm volatile(SPILLWAY_WGMMA("m64n" #rows "k16.f32.f16.f16", sums, operands, ", 0")              \
                         : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));               \
        else                                                                                                \
            asm volatile(SPILLWAY_WGMMA("m64n" #rows "k16.f32.bf16.bf16", sums, operands, ", 0")            \
                         : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));               \
    }
SPILLWAY_WARPGROUP_MMA(32, SPILLWAY_16_SUMS, "{%16, %17, %18, %19}, %20", SPILLWAY_C16(0))
SPILLWAY_WARPGROUP_MMA(64, SPILLWAY_32_SUMS, "{%32, %33, %34, %35}, %36", SPILLWAY_C16(0), SPILLWAY_C16(4))
SPILLWAY_WARPGROUP_MMA(128, SPILLWAY_64_SUMS, "{%64, %65, %66, %67}, %68", SPILLWAY_C16(0), SPILLWAY_C16(4), SPILLWAY_C16(8), SPILLWAY_C16(12))

// In F16, with A in shared memory too: C += A B^T for 32 rows of B, and C += A B for 128 columns.
DEVICE void warpgroup_mma_f16(float (&c)[4][4], uint64_t a, uint64_t b) {
    asm volatile(SPILLWAY_WGMMA("m64n32k16.f32.f16.f16", SPILLWAY_16_SUMS, "%16, %17", ", 0, 0")
                 : SPILLWAY_C16(0) : "l"(a), "l"(b));
}

DEVICE void warpgroup_mma_f16_transposed(float (*c)[4], uint64_t a, uint64_t b) {
    asm volatile(SPILLWAY_WGMMA("m64n128k16.f32.f16.f16", SPILLWAY_64_SUMS, "%64, %65", ", 0, 1")
                 : SPILLWAY_C16(0), SPILLWAY_C16(4), SPILLWAY_C16(8), SPILLWAY_C16(12) : "l"(a), "l"(b));
}
// clang-format on
#endif

}  // namespace spillway
