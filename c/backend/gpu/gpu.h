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
    int64_t tokens, slice_rows;

    float* scores;  // these four on the device
    int64_t* score_stride;
    BatchRow *rows, *device_spans;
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
    Memory staging;  // of jobs whose x is the host's
    uint8_t* host_tables = nullptr;
    float *host_x = nullptr, *host_sum = nullptr;
    bool signals = false;  // the last job raises a signal when it ends
    int transit_half = 0;

    std::vector<JobPiece> pieces;  // these two are kept only to reuse their memory
    std::vector<uint8_t> table_image;
};

struct Gpu {
    DeviceTable table;
    OwnedDriver driver;
    KernelChoice choice;
    int64_t budget_bytes;  // for this backend's own allocations
    int64_t piece_bytes;
    Bus bus;
    Schedule schedule;
    std::vector<Memory> allocations;  // since the last `reserve`
    int64_t allocated_bytes = 0;      // of the device's own memory
    std::vector<uint8_t*> mapped_files;
    Bytes sample_scratch;
    Pass pass;
    Jobs jobs;
    Memory codebooks;
    Status failure;  // of work that was only queued; it sticks
};

// Also makes it the calling thread's device.
inline Gpu& gpu_of(void* self) {
    Gpu& gpu = *static_cast<Gpu*>(self);
    make_current(*gpu.driver);
    return gpu;
}

// device.cpp
Status map_files(void* self, std::span<const Bytes> runs, std::vector<const uint8_t*>* addresses);

// lower.cpp
int64_t measure_scratch(std::span<const Op> ops);
Status launch_segment(Gpu& gpu, const Segment& segment);

// layers.cpp
extern const LayerTable kGpuLayers;

// jobs.cpp
void lay_out_staging(Jobs& jobs, Arena& host);
int64_t job_bytes(const JobLimits& limits);
Status submit_job(void* self, const ExpertJob& job);
Status await_job(void* self, const float** sum);

}  // namespace spillway
