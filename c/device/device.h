// A device is a table of functions. GPU backends are shared objects beside the program, so that one
// build starts on any machine.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/pool.h"
#include "device/layer_device.h"
#include "device/sample.h"

namespace spillway {

enum class Backend { cuda, hip, vulkan, cpu };  // in the order of the chain
constexpr int kBackends = 4;
constexpr const char* kBackendNames[kBackends] = {"cuda", "hip", "vulkan", "cpu"};

inline const char* backend_name(Backend backend) { return kBackendNames[int(backend)]; }

using Fence = uint32_t;

struct Capacity {
    int64_t host_bytes = 0;       // of RAM that the device takes for its jobs
    int64_t workspace_bytes = 0;  // of its own memory, likewise
    int64_t usable_bytes = 0;     // of its own memory, in all
};

struct DeviceTable {
    void (*close)(void* self);

    // Runs ops in order. Only the CPU has this; a GPU runs ops as the device of layers.
    void (*run)(void* self, std::span<const Op> ops, const Batch& batch);

    // The stateless entry: uploads w, computes y = x w^T as MatmulOp does, and keeps nothing.
    // On failure y is untouched.
    Status (*matmul)(void* self, const Tensor& y, const Tensor& x, const Weight& w, bool exact);

    // The limit that its matmuls work against: bytes a second read from its memory, far beyond the caches,
    // in the best of several passes. The CPU reads `ram_bytes` for it.
    Status (*read_rate)(void* self, int64_t ram_bytes, double* rate);

    // What `reserve` would take and find, for planning.
    Status (*measure)(void* self, const JobLimits& limits, Capacity* capacity);

    // Before any job: gives up what it had reserved, takes the workspace for `limits`, then up to
    // `wanted_bytes` more for the caller to divide into expert slots. A device that reads host memory gives
    // none.
    Status (*reserve)(void* self, const JobLimits& limits, int64_t wanted_bytes, std::span<uint8_t>* slots);

    // Whether it has kernels for experts like this one.
    bool (*accepts)(void* self, const Expert& expert);

    // Starts a job; one runs at a time, and what it borrows must last until `wait` returns.
    Status (*submit)(void* self, const ExpertJob& job, Fence* fence);

    // The job's sum, [rows, width], in the device's staging memory until the next job.
    Status (*wait)(void* self, Fence fence, const float** sum);

    const LayerTable* layers = nullptr;  // null for a device that runs only experts

    // Lets it address this host memory, anonymous and page-aligned, so that experts which lie there need no
    // staging. It replaces what was shared before, and an empty span shares nothing. Failure is harmless.
    Status (*share)(void* self, Bytes memory) = nullptr;
    // The same for whole pages of read-only file mappings, in rising order.
    Status (*share_files)(void* self, std::span<const Bytes> ranges) = nullptr;

    // How long the last job took by the device's own clock, or 0 if it cannot tell.
    double (*job_seconds)(void* self) = nullptr;

    // A token for each row. Null for a device that leaves this to the CPU.
    Status (*sample)(void* self, std::span<const SampleRow> rows, int32_t* tokens) = nullptr;
};

struct CloseDevice {
    void (*close)(void*);
    void operator()(void* self) const { close(self); }
};

struct Device {
    Backend backend = Backend::cpu;
    std::string description;  // the GPU's name, or the CPU's kernels
    const DeviceTable* table = nullptr;
    std::unique_ptr<void, CloseDevice> state;
    bool reads_ram = false;  // a GPU whose memory is the RAM: it gives no slots, and takes experts without

    void* self() const { return state.get(); }
};

inline Device make_device(Backend backend, std::string description, const DeviceTable& table, void* self) {
    return {backend, std::move(description), &table, {self, {table.close}}};
}

struct DeviceSettings {
    Pool* pool = nullptr;     // borrowed
    int64_t vram_bytes = 0;   // 0: what is free
    std::string cpu_kernels;  // empty: the best that this processor runs
    int gpu_index = 0;
    bool named = false;           // by the user; otherwise a device that is unlikely to help is refused
    double timeout_seconds = 30;  // of a wait for a GPU; CUDA and HIP give a prefill longer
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
