// Measurements: the machine's limit, the expert kernels at Kimi K3's widths, and whole models.
#pragma once

#include "bench/timing.h"
#include "engine/engine.h"

namespace spillway {

// Bytes a second that all the threads read from RAM, far beyond the caches: the best of several passes.
Status measure_ram_rate(Machine& machine, const Monitor& monitor, double* rate);

struct ExpertTiming {
    Backend backend;
    int64_t tokens;
    Timing timing;
    double bytes, flops;  // of the weights that are used, and of the products
};

// Sixteen experts with the same tokens each.
struct UploadTiming {
    Backend backend;
    int64_t tokens;
    double upload_seconds, cpu_seconds;  // for one expert
};

// 16 of 64 random MXFP4 experts for each token, through the chain, from host inputs to the host's sum.
Status bench_experts(Machine& machine, bool exact, const Monitor& monitor,
                     std::vector<ExpertTiming>* resident, std::vector<UploadTiming>* uploads);

struct ModelTiming {
    double prefill_seconds;       // for the whole prompt
    double decode_token_seconds;  // the mean, from an empty context
};

Status bench_model(Engine& engine, int64_t prompt_tokens, int64_t decode_tokens, ModelTiming* timing);

}  // namespace spillway
