// Measurements: the expert kernels at real widths, and whole models.
#pragma once

#include "bench/timing.h"
#include "engine/engine.h"

namespace spillway {

struct ExpertShape {
    const char* title;
    Format format;
    int64_t width, hidden;
    int64_t chosen;  // by each token, of four times as many
    Activation activation;
};

constexpr ExpertShape kKimiExperts = {"Kimi K3, MXFP4", Format::mxfp4, 3584, 3072, 16, {4, 25}};
constexpr ExpertShape kGlmExperts = {"GLM-5, FP8", Format::fp8, 6144, 2048, 8, {}};

struct ExpertTiming {
    Backend backend;
    int64_t tokens;
    Timing timing;
    double bytes, flops;  // of the weights that are used, and of the products
};

// Experts that all have the same tokens.
struct UploadTiming {
    Backend backend;
    int64_t tokens;
    double upload_seconds, cpu_seconds;  // for one expert
};

// Random experts through the expert service, from host inputs to the host's sum. `uploads` may be null.
Status bench_experts(Machine& machine, const ExpertShape& shape, bool exact, bool on_cpu,
                     const Monitor& monitor, std::vector<ExpertTiming>* resident,
                     std::vector<UploadTiming>* uploads);

// 512 tokens on a whole layer of `count` experts, on each GPU that has room for them.
Status bench_expert_layer(Machine& machine, const ExpertShape& shape, int64_t count, bool exact,
                          const Monitor& monitor, std::vector<ExpertTiming>* timings);

std::vector<int32_t> random_prompt(uint64_t seed, int64_t tokens, int64_t vocab);

// Appends the tokens, `rows` at a time.
Status time_steps(Engine& engine, Sequence& sequence, std::span<const int32_t> tokens, int64_t rows,
                  double* seconds);

// The GPU, if the GPUs hold every layer, and else the CPU.
const Device& weights_device(const Engine& engine);

struct ModelTiming {
    double prefill_seconds;       // for the whole prompt
    double decode_token_seconds;  // the mean, after the prompt
    int64_t token_bytes;          // of weights
    double token_flops;           // of a prompt token's products with weights
    const Device* device;         // that holds the weights
    double read_rate, share_of_limit;
};

// On a shared machine a memory's rate drifts, so decoding takes turns with measuring it. Each turn is held
// against the higher of the rates before and after it, and the median turn gives the share.
Status bench_model(Engine& engine, int64_t prompt_tokens, int64_t decode_tokens, ModelTiming* timing);

}  // namespace spillway
