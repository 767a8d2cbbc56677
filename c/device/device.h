// A device is a table of functions. GPU backends are shared objects beside the program, so that one
// build starts on any machine.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/pool.h"
#include "device/layer_device.h"
#include "device/sample.h"

namespace spillway {

enum class Backend { cuda, hip, vulkan, cpu };  // in the order in which they are tried
constexpr int kBackends = 4;
constexpr const char* kBackendNames[kBackends] = {"cuda", "hip", "vulkan", "cpu"};

inline const char* backend_name(Backend backend) { return kBackendNames[int(backend)]; }

struct Capacity {
    int64_t host_bytes = 0;       // the RAM that the device takes for its jobs
    int64_t workspace_bytes = 0;  // the device memory that it takes, beside what `allocate` gives out
    int64_t usable_bytes = 0;     // all the device memory that may be used
};

struct DeviceTable {
    void (*close)(void* self);

    // Only the CPU has these two. `run` has finished the ops, in order, when it returns.
    void (*run)(void* self, std::span<const Op> ops, const Batch& batch);
    Arithmetic (*arithmetic)(void* self, Format format, bool exact);

    // A standalone matmul: uploads w, computes y = x w^T as MatmulOp does, and keeps nothing. On failure y is
    // untouched.
    Status (*matmul)(void* self, const Tensor& y, const Tensor& x, const Weight& w, bool exact);

    // Measures the memory bandwidth in bytes a second, as the best of several passes over a buffer far larger
    // than the caches. The CPU's buffer has `ram_bytes`.
    Status (*read_rate)(void* self, int64_t ram_bytes, double* rate);

    // For planning: how much memory `reserve` would take, and how much the device has.
    Status (*measure)(void* self, const JobLimits& limits, Capacity* capacity);

    // Frees all earlier allocations, and allocates the workspace for `limits`. Call it before any job.
    Status (*reserve)(void* self, const JobLimits& limits);

    // Allocates device memory, at most Device::piece_bytes in one call. It lasts until the next `reserve`.
    Status (*allocate)(void* self, int64_t bytes, Bytes* memory);

    // The size of ExpertJob::workspace. Null for a device that needs none.
    int64_t (*job_bytes)(const JobLimits& limits);

    // Whether it has kernels for experts like this one.
    bool (*accepts)(void* self, const Expert& expert);

    // Starts a job; the CPU also finishes it. What the job borrows must last until `wait` returns. If its x
    // is in host memory, call `wait` before submitting the next job.
    Status (*submit)(void* self, const ExpertJob& job);

    // Waits for all jobs. The last one's sum, [rows, width], is in staging memory until the next job.
    Status (*wait)(void* self, const float** sum);

    const LayerTable* layers = nullptr;  // null for a device that runs only experts

    // Pins these ranges of host memory, whole pages in rising order, so that experts which lie there need no
    // staging. They replace those that were pinned before. It pins what it can, and lists that in `pinned`;
    // the failure of any part is returned, and is harmless.
    Status (*pin)(void* self, std::span<const Bytes> ranges, std::vector<Bytes>* pinned) = nullptr;
    // The same for read-only file mappings.
    Status (*pin_files)(void* self, std::span<const Bytes> ranges, std::vector<Bytes>* pinned) = nullptr;

    // Samples a token from each row. Null for a device that leaves sampling to the CPU.
    Status (*sample)(void* self, std::span<const SampleRow> rows, int32_t* tokens) = nullptr;
};

// Whether one of the ranges, which are in rising order, holds the address.
inline bool any_holds(std::span<const Bytes> ranges, const uint8_t* address) {
    const auto after = std::ranges::upper_bound(ranges, address, {},
                                                [](Bytes range) -> const uint8_t* { return range.data(); });
    return after != ranges.begin() && address < after[-1].data() + after[-1].size();
}

struct CloseDevice {
    void (*close)(void*);
    void operator()(void* self) const { close(self); }
};

struct Device {
    Backend backend = Backend::cpu;
    std::string description;  // the GPU's name, or the CPU's kernels
    const DeviceTable* table = nullptr;
    std::unique_ptr<void, CloseDevice> state;
    std::string identity;             // names a GPU and its driver version, for the self-test
    int64_t piece_bytes = INT64_MAX;  // the largest single allocation
    bool follows_cpu = true;          // it can compute experts in the CPU's arithmetic
    bool shares_ram = false;          // its memory is part of the RAM
    int card = 0, cards = 1;          // which of its backend's GPUs it is, and how many there are
    int64_t max_layers = INT64_MAX;

    void* self() const { return state.get(); }
};

inline Device make_device(Backend backend, std::string description, const DeviceTable& table, void* self) {
    return {backend, std::move(description), &table, {self, {table.close}}};
}

// Whether a GPU can run all these experts, which are those of one layer.
inline bool takes_experts(const Device& gpu, std::span<const Expert> experts) {
    return gpu.table->accepts(gpu.self(), experts[0]) &&
           std::ranges::all_of(experts, [&](const Expert& e) { return same_formats(e, experts[0]); });
}

struct DeviceSettings {
    Pool* pool = nullptr;     // borrowed
    int64_t vram_bytes = 0;   // 0: what is free
    std::string cpu_kernels;  // empty: the best that this processor runs
    int gpu_index = 0;
    bool named = false;           // by the user; otherwise a device that is unlikely to help is refused
    double timeout_seconds = 30;  // for one wait on a GPU; a prefill gets longer
    int sharers = 1;              // how many devices are opened on this card; they split its memory
};

// The message of a failure says why the backend is not usable here.
Status device_open(Backend backend, const DeviceSettings& settings, Device* device);
bool backend_is_built(Backend backend);

// The instruction sets that the CPU backend can use on this processor, best first.
std::vector<std::string> cpu_kernel_names();
Status cpu_open(const DeviceSettings& settings, Device* device);

// What a backend's shared object exports. It must come from the same build as the program.
extern "C" void spillway_open_backend(const DeviceSettings& settings, Device* device, Status* status);

}  // namespace spillway
