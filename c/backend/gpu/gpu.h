// The GPU backend, as its own files see it. All its state is here, so a process can have several.
#pragma once

#include <compare>
#include <map>

#include "backend/gpu/multiply.h"
#include "backend/gpu/transfer.h"
#include "device/device.h"

namespace spillway {

struct Mirrored {
    Mirror host = {};
    uint8_t* memory = nullptr;
};

inline bool holds(const Mirrored& m, const void* address) {
    return uintptr_t(address) - uintptr_t(m.host.base) < uintptr_t(m.host.count * m.host.stride_bytes);
}

// Where a byte of the host's would lie. Only the mirrored ones are really there.
inline uint8_t* on_device(const Mirrored& m, const void* address) {
    if (!m.memory || m.host.stride_bytes == 0) return nullptr;
    const int64_t offset = static_cast<const uint8_t*>(address) - m.host.base;
    return m.memory +
           (offset - (m.host.first_byte ? offset / m.host.stride_bytes + 1 : 0) * m.host.first_byte);
}

struct ListKey {  // all that decides a list of ops, and their launches
    int64_t index, kind, rows, spans, output_rows, slice_rows;

    auto operator<=>(const ListKey&) const = default;
};

struct Pass {  // the one in progress
    std::span<const Span> spans;
    bool is_short, has_single_rows;
    int64_t slice_rows;
    ListKey key;

    const int64_t* score_stride;  // these three on the device
    const BatchRow* rows;
    const Span* device_spans;
};

struct Layers {
    DeviceMemory memory;
    int64_t bytes = 0;
    Mirrored arena, pages, fixed_blocks;
    float* scores = nullptr;
    std::span<uint8_t> batch_tables;
    Arena weights;
    std::map<std::pair<const void*, int64_t>, uint8_t*> uploads;  // by host address and size

    Pass pass = {};
    std::vector<uint8_t> batch_image;
    std::map<ListKey, Graph> graphs;  // null for a list that has run only once
};

struct Workspace {
    PinnedMemory pinned;
    uint8_t* host_tables;
    float *host_x, *host_sum;

    DeviceMemory memory;
    std::span<uint8_t> scratch, transit;
    bool job_signals = false;  // the last job does; a layer's GPU's is seldom waited for, and does not
};

struct Gpu {
    int index;
    int64_t budget_bytes;  // for this backend's own allocations
    Stream stream;
    Bus bus;
    Schedule schedule;
    Layers layers;
    Workspace work;
    DeviceMemory slots;
    Status failure;  // of work that was only queued, or of a layer's GPU's job; it sticks
};

// Also makes it the calling thread's device.
inline Gpu& gpu_of(void* self) {
    Gpu& gpu = *static_cast<Gpu*>(self);
    (void)GPU(SetDevice)(gpu.index);
    return gpu;
}

// device.cpp: what may still be allocated.
Status usable_bytes(const Gpu& gpu, int64_t* bytes);

// lower.cpp
void measure_ops(Gpu& gpu, std::span<const Op> ops, LayerNeeds* needs);
Status upload_weights(Gpu& gpu, std::span<const Op> ops);
Status launch_ops(Gpu& gpu, std::span<const Op> ops);

// layers.cpp
extern const LayerTable kGpuLayers;

// sample.cpp
Status sample_rows(void* self, std::span<const SampleRow> rows, int32_t* tokens);

// jobs.cpp
Status measure_jobs(void* self, const JobLimits& limits, Capacity* capacity);
Status reserve_jobs(void* self, const JobLimits& limits, int64_t wanted_bytes, std::span<uint8_t>* slots);
Status submit_job(void* self, const ExpertJob& job, Fence* fence);
Status await_job(void* self, Fence fence, const float** sum);

}  // namespace spillway
