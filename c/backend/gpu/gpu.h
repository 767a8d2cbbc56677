// The GPU backend, as its own files see it. All its state is here, so a process can have several.
#pragma once

#include "backend/gpu/multiply.h"
#include "backend/gpu/transfer.h"
#include "device/device.h"

namespace spillway {

// What launches may know of a batch. All but `spans` is the same for batches of one shape.
struct BatchView {
    std::span<const Span> spans;
    bool is_short, has_single_rows;
    int64_t slice_rows;

    float* scores;  // these four on the device
    const int64_t* score_stride;
    const BatchRow* rows;
    const Span* device_spans;
};

struct Pass {  // the one in progress
    PassMemory memory = {};
    std::vector<BatchView> batches;
    std::vector<uint8_t> table_image;
};

// Some or all of a task's pairs. They are numbered through the job.
struct JobPiece {
    const ExpertTask* task;
    uint8_t* slot;
    int64_t first, count;
    bool starts_window;  // its rows are the first of the buffers again
    bool switches_half;  // its expert is the first in the other half of the transit memory
};

struct Jobs {
    JobLimits limits;
    PinnedMemory staging;  // of jobs whose x is the host's
    uint8_t* host_tables = nullptr;
    float *host_x = nullptr, *host_sum = nullptr;
    bool signals = false;  // the last job does
    int transit_half = 0;

    std::vector<JobPiece> pieces;  // these only save allocations
    std::vector<uint8_t> table_image;
};

struct Gpu {
    int index;
    int64_t budget_bytes;  // for this backend's own allocations
    Stream stream;
    Bus bus;
    Schedule schedule;
    DeviceMemory memory;  // the sampler's scratch, and what `reserve` has given out
    int64_t reserved_bytes = 0;
    Bytes sample_scratch;
    std::vector<PinnedMemory> mapped;
    Pass pass;
    Jobs jobs;
    Status failure;  // of work that was only queued; it sticks
};

// Also makes it the calling thread's device.
inline Gpu& gpu_of(void* self) {
    Gpu& gpu = *static_cast<Gpu*>(self);
    (void)GPU(SetDevice)(gpu.index);
    return gpu;
}

// lower.cpp
int64_t measure_scratch(std::span<const Op> ops);
Status launch_segment(Gpu& gpu, const Segment& segment);

// layers.cpp
extern const LayerTable kGpuLayers;

// sample.cpp
Status sample_rows(void* self, std::span<const SampleRow> rows, int32_t* tokens);

// jobs.cpp
void lay_out_staging(Jobs& jobs, Arena& host);
int64_t job_bytes(const JobLimits& limits);
Status submit_job(void* self, const ExpertJob& job);
Status await_job(void* self, const float** sum);

}  // namespace spillway
