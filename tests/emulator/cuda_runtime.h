// Enough of CUDA to compile the GPU backend as plain C++ and run its kernels on the CPU, so that machines
// without a GPU test them too. It says nothing about speed, or about races between blocks or kernels.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

// NOLINTBEGIN: the names are CUDA's
#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static  // blocks run one at a time
#define __launch_bounds__(...)

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned a = 1, unsigned b = 1, unsigned c = 1) : x(a), y(b), z(c) {}
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Stream;
struct Event;

// Returns false if it cannot end yet. It is then run again from its start, and holds up its stream.
using Work = std::function<bool()>;

// It runs as soon as it can, unless a graph is being recorded.
void enqueue(Stream* stream, Work work);

// The work that runs `kernel` for every thread; empty if no GPU would launch it.
Work launch(dim3 blocks, int threads, size_t shared_bytes, std::function<void()> kernel);

// Ends the launch, for a kernel that waits for the host.
[[noreturn]] void stall();

// Returns once all 32 lanes have called it, with their `mine`, which last until this lane's next call.
using Lane = unsigned[16];
const Lane* meet_warp(const void* mine, size_t bytes);
// The same for two neighbouring warps.
const Lane* meet_wave(const void* mine, size_t bytes);
bool meet_block(bool vote);
uint8_t* shared_memory();

// Background copies are made as late as they may be.
void start_copy(uint8_t* to, const uint8_t* from, size_t bytes = 16);
void commit_copies();
void await_copies(int groups_left);

}  // namespace emulator

using std::max, std::min;

inline void __syncthreads() { emulator::meet_block(false); }
inline int __syncthreads_or(int vote) { return emulator::meet_block(vote); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
#define __cosf cosf
#define __sinf sinf
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return std::countl_zero(unsigned(bits)); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return uint64_t(__uint128_t(a) * b >> 64); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline unsigned atomicInc(unsigned* p, unsigned last) { return std::exchange(*p, *p >= last ? 0 : *p + 1); }

template <class T>
T atomicAdd(T* p, T more) {
    return std::exchange(*p, *p + more);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
    memcpy(&value, emulator::meet_warp(&value, sizeof value)[threadIdx.x % 32 ^ mask], sizeof value);
    return value;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
    memcpy(&value, emulator::meet_warp(&value, sizeof value)[lane], sizeof value);
    return value;
}

inline void __syncwarp() { __shfl_sync(0, 0, 0); }

enum cudaError_t {
    cudaSuccess,
    cudaErrorNotReady,
    cudaErrorMemoryAllocation,
    cudaErrorInvalidValue,
    cudaErrorHostMemoryAlreadyRegistered
};
enum {
    cudaHostAllocMapped,
    cudaHostRegisterReadOnly,
    cudaHostRegisterPortable,
    cudaEventDisableTiming,
    cudaStreamNonBlocking,
    cudaMemcpyDefault,
    cudaStreamCaptureModeThreadLocal,
    cudaFuncAttributeMaxDynamicSharedMemorySize,
    cudaFuncAttributePreferredSharedMemoryCarveout,
    cudaLaunchAttributeProgrammaticStreamSerialization
};

using cudaStream_t = emulator::Stream*;
using cudaEvent_t = emulator::Event*;
using cudaGraph_t = std::vector<emulator::Work>*;
using cudaGraphExec_t = cudaGraph_t;

struct cudaDeviceProp {
    const char* name = "emulated GPU";
    int integrated = 0, multiProcessorCount = 1;  // so that small tests take the largest tiles
};
struct cudaFuncAttributes {
    int ptxVersion, binaryVersion;
    size_t sharedSizeBytes;
};
struct cudaLaunchAttribute {
    int id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};
struct cudaLaunchConfig_t {
    dim3 blocks, threads;
    size_t shared_bytes;
    cudaStream_t stream;
    cudaLaunchAttribute* attributes;
    unsigned attribute_count;
};

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* c, void (*kernel)(Arguments), const Arguments& a) {
    const emulator::Work work =
        emulator::launch(c->blocks, int(c->threads.x), c->shared_bytes, [=] { kernel(a); });
    if (!work) return cudaErrorInvalidValue;
    emulator::enqueue(c->stream, work);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** p, size_t bytes);
cudaError_t cudaFree(void* p);
cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);

inline cudaError_t cudaHostAlloc(void** p, size_t bytes, int) { return cudaMalloc(p, bytes); }
inline cudaError_t cudaFreeHost(void* p) { return cudaFree(p); }
inline cudaError_t cudaHostRegister(void*, size_t, int) { return cudaSuccess; }
inline cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
inline cudaError_t cudaHostGetDevicePointer(void** address, void* pinned, int) {
    *address = pinned;
    return cudaSuccess;
}
template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, const T& symbol, size_t bytes) {
    memcpy(to, &symbol, bytes);
    return cudaSuccess;
}
inline cudaError_t cudaGetDeviceCount(int* count) {
    *count = 1;
    return cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* p, int byte, size_t bytes, cudaStream_t stream) {
    emulator::enqueue(stream, [=] { return memset(p, byte, bytes) == p; });
    return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t stream) {
    emulator::enqueue(stream, [=] { return memcpy(to, from, bytes) == to; });
    return cudaSuccess;
}
inline cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* copy, cudaGraph_t graph, int) {
    *copy = new std::vector(*graph);
    return cudaSuccess;
}
inline cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}
inline cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
inline const char* cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid launch";
}

inline cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    for (const emulator::Work& node : *graph) emulator::enqueue(stream, node);
    return cudaSuccess;
}

constexpr auto succeed = [](auto...) { return cudaSuccess; };
constexpr auto cudaSetDevice = succeed, cudaDriverGetVersion = succeed, cudaGetDeviceProperties = succeed,
               cudaGetLastError = succeed, cudaFuncGetAttributes = succeed, cudaFuncSetAttribute = succeed;
// NOLINTEND
