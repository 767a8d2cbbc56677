// One layer's expert work, as it is handed to a device.
#pragma once

#include <algorithm>
#include <span>

#include "base/memory.h"
#include "device/op.h"

namespace spillway {

struct ExpertTask {
    const Expert* expert;  // in host memory
    int32_t first, count;  // its run of the job's `pairs`
    uint8_t* slot;         // where the device keeps it; null if it only passes through
    bool upload;           // the slot does not hold it yet
};

// sum[t] = the sum, in rank order, of weights[t, rank] * expert(x[t]) over the pairs of the tasks.
// Its experts have one shape. Only the CPU is given a mix of formats.
struct ExpertJob {
    Tensor x;
    int64_t top_k;
    const float* weights;  // [x.rows, top_k]
    const int32_t* pairs;  // t * top_k + rank, grouped by expert
    std::span<const ExpertTask> tasks;
    Activation activation;
    bool exact;
    bool short_spans = false;  // each row must get the bits of a single step, however many there are
    Tensor device_y = {};      // if set, x lies on the device, which is its device, and the sum goes here
    // A later job of the same call, for other pairs. A layer's GPU adds its sum to device_y, and the CPU's
    // next `wait` gives the sum of all these jobs, in rank order. Other jobs ignore it.
    bool continues = false;
};

// The most that any one job will need, known from the memory plan.
struct JobLimits {
    int64_t pairs = 0, tasks = 0;
    int64_t row_values = 0;     // rows * width
    int64_t hidden_values = 0;  // pairs * hidden
    int64_t pair_values = 0;    // pairs * padded_stride(width)
    int64_t slot_bytes = 0;     // of a routed expert, which may have to pass through
    int64_t scratch_bytes = 0;  // that a layer's GPU's ops need; jobs share it
};

}  // namespace spillway
