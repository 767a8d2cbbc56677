// Steps of every size, from one row to thousands, against the bytes and the arithmetic that they need.
#pragma once

#include "bench/bench.h"

namespace spillway {

struct SweepPoint {
    int64_t rows;
    double seconds;
    double bytes;  // of weights, if the rows choose their experts independently and evenly
    double flops;  // of the matmuls with weights
};

// Prompts of up to `most_tokens`, each from an empty context. The medians count.
Status sweep_prompts(Engine& engine, int64_t most_tokens, std::vector<SweepPoint>* points);

// A step of 2, 4, 8 and more streams, up to the plan's sequences, as the scheduler runs and samples them.
Status sweep_streams(Engine& engine, int64_t decode_tokens, std::vector<SweepPoint>* points);

}  // namespace spillway
