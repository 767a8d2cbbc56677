// The CPU backend, as its own files see it.
#pragma once

#include "backend/cpu/kernels.h"
#include "device/device.h"

namespace spillway {

// An op whose rows need more scratch than this takes them in waves.
constexpr int64_t kScratchBytes = 96 << 20;

constexpr int64_t kMaxKeyInputBytes = kMaxKeyWidth * sizeof(float) + kCacheLineBytes;  // once prepared

struct Cpu {
    Pool& pool;
    const Kernels& kernels;
    Mapping scratch = {};
    Mapping outputs = {}, output_of_pair = {}, sum = {};  // a job's staging
};

inline Arena scratch_of(const Cpu& cpu) { return {cpu.scratch.get(), kScratchBytes}; }

inline const MatmulKernel& matmul_kernel(const Cpu& cpu, Format format, bool exact) {
    return (exact ? cpu.kernels.exact : cpu.kernels.rounded)[int(format)];
}

// Splits the rows of all the products over the threads, in one loop.
void run_products(const Cpu& cpu, const MatmulKernel& kernel, std::span<const Product> products);

// matmul.cpp
void run(const Cpu&, const Batch&, const MatmulOp&);
void run(const Cpu&, const Batch&, const HeadMatmulOp&);
// rowwise.cpp
void run(const Cpu&, const Batch&, const EmbedOp&);
void run(const Cpu&, const Batch&, const PickOutputsOp&);
void run(const Cpu&, const Batch&, const ScaleOp&);
void run(const Cpu&, const Batch&, const GateOp&);
void run(const Cpu&, const Batch&, const RmsNormOp&);
void run(const Cpu&, const Batch&, const CopyHeadTailsOp&);
void run(const Cpu&, const Batch&, const MixResidualsOp&);
void run(const Cpu&, const Batch&, const RouteOp&);
// attention.cpp
void run(const Cpu&, const Batch&, const RopeOp&);
void run(const Cpu&, const Batch&, const AppendOp&);
void run(const Cpu&, const Batch&, const AttentionOp&);
// delta_rule.cpp
void run(const Cpu&, const Batch&, const ShortConvOp&);
void run(const Cpu&, const Batch&, const DeltaRuleOp&);
// experts.cpp: leaves the job's sum in cpu.sum
void run_job(const Cpu&, const ExpertJob&);

}  // namespace spillway
