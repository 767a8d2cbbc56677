// The CPU backend, as its own files see it.
#pragma once

#include <cmath>

#include "backend/cpu/kernels.h"
#include "device/device.h"

namespace spillway {

// An op whose rows need more scratch than this takes them in waves.
constexpr int64_t kScratchBytes = 96 << 20;

constexpr int64_t kMaxKeyInputBytes = kMaxKeyWidth * sizeof(float) + kCacheLineBytes;  // of a prepared query

struct Cpu {
    Pool& pool;
    const Kernels& kernels;
    Mapping scratch = {};
};

inline Arena scratch_of(const Cpu& cpu) { return {cpu.scratch.get(), kScratchBytes}; }

inline const MatmulKernels& kernels_for(const Cpu& cpu, Format format, bool exact) {
    const QuantKernels& quants = *cpu.kernels.quants;
    if (is_quant(format)) return exact ? quants.exact : quants.rounded[int(format) - kFirstQuant];
    return (exact ? cpu.kernels.exact : cpu.kernels.rounded)[int(format)];
}

inline const MatmulKernel& matmul_kernel(const Cpu& cpu, Format format, bool exact) {
    return kernels_for(cpu, format, exact).ordered;
}

// Whether a span of this length uses the GEMM. For experts this goes by the rows that the span gives the
// average expert. An expert's actual count depends on the other spans, which must not change a row's bits.
inline bool takes_gemm(const MatmulKernels& kernels, int64_t span_rows, int64_t top_k = 1,
                       int64_t experts = 1) {
    return span_rows > kShortSpanRows && span_rows * top_k >= kernels.gemm.break_even_tokens * experts;
}

// The length of the span that a row of x is in. If x has only some of the batch's rows, each counts as a span
// of one.
inline int64_t span_rows_of(std::span<const int32_t> span_rows, const Tensor& x, int64_t row) {
    return std::ssize(span_rows) == x.rows ? span_rows[row] : 1;
}

// Splits the rows of all the matmuls over the threads, in one loop.
void run_matmuls(const Cpu& cpu, const MatmulKernel& kernel, std::span<const MatmulArgs> matmuls);

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

inline Weight as_weight(const float* matrix, int64_t rows, int64_t cols) {
    return {Format::f32, reinterpret_cast<const uint8_t*>(matrix), nullptr, rows, cols};
}

// For a kernel that walks memory in columns, which the processor's own prefetching cannot follow.
inline void prefetch(const Weight& w) {
    for (int64_t i = 0; i < code_bytes(w); i += kCacheLineBytes) __builtin_prefetch(w.codes + i, 0, 2);
}

// device.cpp
std::vector<const Kernels*> usable_kernels();  // the best first
// matmul.cpp
void run(const Cpu&, const Batch&, const MatmulOp&);
void run(const Cpu&, const Batch&, const HeadMatmulOp&);
// rowwise.cpp
void rms_norm(const Cpu&, float* y, const float* x, int64_t n, Vector gain, float eps);
void rotate(float* x, int64_t cols, const Rotation&, int64_t position);
void run(const Cpu&, const Batch&, const EmbedOp&);
void run(const Cpu&, const Batch&, const PickOutputsOp&);
void run(const Cpu&, const Batch&, const ScaleOp&);
void run(const Cpu&, const Batch&, const GateOp&);
void run(const Cpu&, const Batch&, const RmsNormOp&);
void run(const Cpu&, const Batch&, const LayerNormOp&);
void run(const Cpu&, const Batch&, const CopyHeadTailsOp&);
void run(const Cpu&, const Batch&, const RopeOp&);
// residuals.cpp
void run(const Cpu&, const Batch&, const MixResidualsOp&);
void run(const Cpu&, const Batch&, const ReadStreamsOp&);
void run(const Cpu&, const Batch&, const WriteStreamsOp&);
void run(const Cpu&, const Batch&, const SumStreamsOp&);
void run(const Cpu&, const Batch&, const GateStreamsOp&);
// caches.cpp
void run(const Cpu&, const Batch&, const AppendOp&);
void run(const Cpu&, const Batch&, const RememberOp&);
void run(const Cpu&, const Batch&, const PreviousOp&);
void run(const Cpu&, const Batch&, const CompressOp&);
// indexer.cpp
void run(const Cpu&, const Batch&, const IndexerOp&);
// attention.cpp
void run(const Cpu&, const Batch&, const AttentionOp&);
void run(const Cpu&, const Batch&, const SparseAttentionOp&);
// delta_rule.cpp
void run(const Cpu&, const Batch&, const ShortConvOp&);
void run(const Cpu&, const Batch&, const DeltaRuleOp&);
// route.cpp
void run(const Cpu&, const Batch&, const RouteOp&);
// sample.cpp
void run_sampler(const Cpu&, std::span<const SampleRow>, int32_t* tokens);
// experts.cpp
void run_job(const Cpu&, const ExpertJob&);
void run(const Cpu&, const Batch&, const SumPairsOp&);

}  // namespace spillway
