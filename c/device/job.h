// Some of a layer's experts, as the expert service hands them to a device.
#pragma once

#include <algorithm>
#include <span>

#include "device/op.h"

namespace spillway {

using Bytes = std::span<uint8_t>;

template <class T>
Bytes bytes_of(const T* values, int64_t count) {
    return {reinterpret_cast<uint8_t*>(const_cast<T*>(values)), size_t(count) * sizeof(T)};
}

// The tensor's memory, including the padding between its rows.
inline Bytes bytes_of(const Tensor& t) {
    return bytes_of(t.data, t.rows ? (t.rows - 1) * t.stride + t.cols : 0);
}

struct ExpertTask {
    const Expert* expert;     // in host memory
    int32_t first, count;     // its range in the job's `pairs`
    uint8_t* slot = nullptr;  // its place in the device's cache; null if it is uploaded for this job only
    bool upload = false;      // the slot does not hold it yet
};

// A pair is a token and one of the experts that it chose. A job's experts have one shape, and only the CPU is
// given a mix of formats. There are two kinds of job:
//
// With `outputs`, each pair's expert(x[t]) goes to a row of its own, in the order of the tasks, and in the
// CPU's arithmetic. The CPU takes only this kind, and a GPU takes it only for its own layers.
//
// Without, sum[t] += weights[t, rank] * expert(x[t]) for one task after another, so the sum's bits do not
// depend on how the tasks are divided into jobs.
struct ExpertJob {
    Tensor x;
    int64_t top_k;
    const float* weights;  // [x.rows, top_k]
    const int32_t* pairs;  // t * top_k + rank, grouped by expert
    std::span<const ExpertTask> tasks;
    Activation activation;
    bool exact;
    bool short_spans = false;  // each row must get the bits of a single step, however many there are

    Tensor outputs = {};
    ExpertArithmetic arithmetic = {};
    // With these two, the CPU decides whether a span gives the average expert enough rows for a GEMM, which
    // does not follow `arithmetic`.
    std::span<const int32_t> span_rows = {};  // as in a Batch
    int64_t layer_experts = 1;

    bool continues = false;  // it adds to the previous job's sum, instead of starting from zero
    bool is_last = true;     // the sum is wanted after this job

    // For a GPU's own layer, x, `outputs` and `y`, which takes the sum, lie in its memory, and the job is
    // only queued. Otherwise x is the host's, and `wait` gives the sum.
    bool is_on_device = false;
    Tensor y = {};
    Bytes workspace = {};  // DeviceTable::job_bytes of its memory, the same for jobs that continue each other
};

// The most that any one job will need.
struct JobLimits {
    int64_t pairs = 0, tasks = 0;
    int64_t row_values = 0;     // rows * width
    int64_t hidden_values = 0;  // pairs * hidden
    int64_t pair_values = 0;    // pairs * padded_stride(width)
    int64_t slot_bytes = 0;     // of the largest routed expert, which a job may have to upload
    bool has_host_jobs = true;  // some jobs have their x in host memory
    int64_t sample_bytes = 0;   // of scratch for the device's sampler
    bool is_frugal = false;     // use a smaller workspace, at some cost in speed
};

inline void widen_limits(JobLimits& limits, std::span<const Expert> experts, int64_t rows, int64_t top_k) {
    const Weight& gate = experts[0].gate;
    const int64_t pairs = rows * top_k;
    limits.pairs = std::max(limits.pairs, pairs);
    limits.tasks = std::max(limits.tasks, std::ssize(experts));
    limits.row_values = std::max(limits.row_values, rows * gate.cols);
    limits.hidden_values = std::max(limits.hidden_values, pairs * gate.rows);
    limits.pair_values = std::max(limits.pair_values, pairs * padded_stride(gate.cols));
    if (experts.size() > 1) limits.slot_bytes = std::max(limits.slot_bytes, slot_bytes(experts[0]));
}

}  // namespace spillway
